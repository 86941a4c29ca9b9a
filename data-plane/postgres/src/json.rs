//! Turns a value's text into the JSON that `to_jsonb` would give. Any text gives valid JSON.

use serde_json::value::RawValue;

/// Postgres's own limit on an array's dimensions.
const MAX_DIMENSIONS: usize = 6;

/// No float's exponent is larger.
const MAX_EXPONENT: usize = 400;

/// How the values of a type, or the items of its arrays, are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Text,
    Boolean,
    Number,
    Json,
    Timestamp,
    Bytes,
}

/// Outside arrays, numbers that JSON lacks are null, and bytes have no prefix.
pub fn write_value(out: &mut Vec<u8>, shape: Shape, text: &str) {
    match shape {
        Shape::Number if matches!(text, "NaN" | "Infinity" | "-Infinity") => out.extend(b"null"),
        Shape::Bytes => write_string(out, text.strip_prefix("\\x").unwrap_or(text)),
        _ => write_item(out, shape, text),
    }
}

/// `delimiter` is the comma, for all but a few types.
pub fn write_array(out: &mut Vec<u8>, shape: Shape, delimiter: char, text: &str) {
    // Bounds, as in `[5:6]={7,8}`, are dropped.
    let mut rest = text.split_once('=').filter(|_| text.starts_with('[')).map_or(text, |cut| cut.1);
    let start = out.len();
    if write_items(out, shape, delimiter, &mut rest, MAX_DIMENSIONS).is_none() || !rest.is_empty() {
        out.truncate(start);
        write_string(out, text);
    }
}

pub fn write_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("a Vec takes any write");
}

fn write_items(
    out: &mut Vec<u8>,
    shape: Shape,
    delimiter: char,
    rest: &mut &str,
    depth: usize,
) -> Option<()> {
    *rest = rest.strip_prefix('{')?;
    out.push(b'[');
    let mut has_more = !rest.starts_with('}');
    while has_more {
        if rest.starts_with('{') {
            write_items(out, shape, delimiter, rest, depth.checked_sub(1)?)?;
        } else if let Some((item, after)) = unquote(rest) {
            write_item(out, shape, &item);
            *rest = after;
        } else {
            let item;
            (item, *rest) = rest.split_at(rest.find([delimiter, '}'])?);
            if item == "NULL" { out.extend(b"null") } else { write_item(out, shape, item) }
        }
        has_more = rest.strip_prefix(delimiter).map(|after| *rest = after).is_some();
        out.extend(has_more.then_some(b','));
    }
    *rest = rest.strip_prefix('}')?;
    out.push(b']');
    Some(())
}

/// The text in the double quotes that `text` begins with, without its backslashes,
/// and what follows.
pub fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut characters, mut inside) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match characters.next()? {
            '"' => return Some((inside, characters.as_str())),
            '\\' => inside.push(characters.next()?),
            character => inside.push(character),
        }
    }
}

fn write_item(out: &mut Vec<u8>, shape: Shape, text: &str) {
    match (shape, text) {
        (Shape::Boolean, "t") => out.extend(b"true"),
        (Shape::Boolean, "f") => out.extend(b"false"),
        (Shape::Number, _) if write_number(out, text).is_some() => {}
        (Shape::Json, _) if serde_json::from_str::<&RawValue>(text).is_ok() => {
            out.extend(text.as_bytes())
        }
        (Shape::Timestamp, _) => write_string(out, &iso_timestamp(text)),
        _ => write_string(out, text),
    }
}

/// With every digit, and no exponent. Writes nothing if it is no number.
fn write_number(out: &mut Vec<u8>, text: &str) -> Option<()> {
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let exponent =
        exponent.parse().ok().filter(|found: &isize| found.unsigned_abs() <= MAX_EXPONENT)?;
    let unsigned = mantissa.strip_prefix('-').unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    if unsigned.len() < mantissa.len() && digits().any(|digit| digit != b'0') {
        out.push(b'-');
    }
    let point = whole.len().cast_signed() + exponent;
    let before = digits().chain(std::iter::repeat(b'0')).take(point.max(0).unsigned_abs());
    let start = out.len();
    out.extend(before.skip_while(|&digit| digit == b'0'));
    out.extend((out.len() == start).then_some(b'0'));
    if point < (whole.len() + fraction.len()).cast_signed() {
        out.push(b'.');
        out.extend(std::iter::repeat_n(b'0', point.min(0).unsigned_abs()));
        out.extend(digits().skip(point.max(0).unsigned_abs()));
    }
    Some(())
}

/// From `2024-02-29 13:14:15+02`, with or without an offset or an era.
fn iso_timestamp(text: &str) -> String {
    let Some((date, rest)) = text.split_once(' ') else { return text.into() };
    let (time, era) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
    let has_bare_hours = time.rfind(['+', '-']).is_some_and(|sign| time.len() - sign == 3);
    [date, "T", time, if has_bare_hours { ":00" } else { "" }, era].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use belfry_testing::seeded;

    const SHAPES: [Shape; 6] =
        [Shape::Text, Shape::Boolean, Shape::Number, Shape::Json, Shape::Timestamp, Shape::Bytes];

    fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        write(&mut out);
        String::from_utf8(out).unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_gives_valid_json(text in r#"[-{}\[\]",\\=e.+019 tNULé]{0,12}"#) {
            for shape in SHAPES {
                for json in [
                    written(|out| write_value(out, shape, &text)),
                    written(|out| write_array(out, shape, ',', &text)),
                    written(|out| write_array(out, shape, ',', &format!("{{{text}}}"))),
                ] {
                    prop_assert!(serde_json::from_str::<&RawValue>(&json).is_ok(), "{}", json);
                }
            }
        }

        #[test]
        fn a_float_keeps_its_value_and_loses_its_exponent(float in prop::num::f64::NORMAL) {
            let json = written(|out| write_value(out, Shape::Number, &format!("{float:e}")));
            prop_assert_eq!(json, float.to_string());
        }
    }
}

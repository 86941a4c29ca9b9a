//! Any stream gives whole rows or an error. Any value's text gives valid JSON.

use belfry_postgres::json::{Shape, write_array, write_value};
use belfry_postgres::pgoutput::{Datum, Parser};
use bytes::Bytes;
use serde_json::value::RawValue;

use crate::Target;

/// Messages, with a byte that no text has between them.
pub(crate) const PGOUTPUT: Target = Target {
    name: "pgoutput",
    check: check_stream,
    seeds: &[b"R\0\0\0\x07s\0t\0d\0\x02\x01id\0\0\0\0\x17\0\0\0\0\0b\0\0\0\0\x19\0\0\0\0\xfe\
        I\0\0\0\x07N\0\x02t\0\0\0\x011t\0\0\0\x02\xc3\xa9\xfe\
        U\0\0\0\x07O\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u\xfe\
        D\0\0\0\x07K\0\x02t\0\0\0\x012n\xfeT"],
};

pub(crate) const VALUES: Target = Target {
    name: "values",
    check: check_value,
    seeds: &[
        br#"[0:1]={{1,NULL},{"a\"b",t}}"#,
        b"-12.50e-3",
        b"2024-02-29 13:14:15+02 BC",
        br#"{"a": [1, null]}"#,
        br"\x00ff",
    ],
};

fn check_stream(input: &[u8]) {
    let mut parser = Parser::default();
    for message in input.split(|&byte| byte == 0xfe) {
        let Ok(Some(row)) = parser.parse(Bytes::copy_from_slice(message)) else { continue };
        assert!(row.new.is_some() || row.old.is_some());
        let width = row.relation.columns.len();
        for tuple in row.new.iter().chain(&row.old) {
            let texts = (0..width).filter_map(|index| tuple.get(index).text());
            assert!(texts.map(str::len).sum::<usize>() < message.len());
            assert_eq!(tuple.get(width), Datum::Absent);
        }
    }
}

fn check_value(input: &[u8]) {
    use Shape::{Boolean, Bytes, Json, Number, Text, Timestamp};
    let Ok(text) = str::from_utf8(input) else { return };
    for shape in [Text, Boolean, Number, Json, Timestamp, Bytes] {
        written(|out| write_array(out, shape, ',', text));
        let value = written(|out| write_value(out, shape, text));
        if let (Number, Ok(number)) = (shape, value.get().parse::<f64>()) {
            assert_eq!(text.parse(), Ok(number), "it was written as {value}");
        }
    }

    // As Postgres would print an array of its lines.
    let items: Vec<_> = text.lines().collect();
    let quote = |item: &&str| format!("\"{}\"", item.replace('\\', r"\\").replace('"', "\\\""));
    let array = format!("{{{}}}", items.iter().map(quote).collect::<Vec<_>>().join(","));
    let json = written(|out| write_array(out, Text, ',', &array));
    assert_eq!(json.get(), serde_json::json!(items).to_string());
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Box<RawValue> {
    let mut out = Vec::new();
    write(&mut out);
    serde_json::from_slice(&out).expect("it is not one JSON value")
}

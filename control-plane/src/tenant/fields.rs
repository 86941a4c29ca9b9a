//! Reads single values of an admin request. Numbers and booleans may come as strings.

use serde_json::Value;

/// What is wrong with a value, in the words that follow its name in a 422.
pub(crate) type FieldError = &'static str;

pub(crate) const BLANK: FieldError = "can't be blank";
pub(crate) const INVALID: FieldError = "is invalid";
pub(crate) const TOO_LARGE: FieldError = "is too large";

/// For names, hosts and secrets.
const MAX_TEXT_BYTES: usize = 4096;

pub(super) fn integer(value: &Value) -> Result<i64, FieldError> {
    // Some encoders write every number with a point.
    let whole =
        |number: f64| (number.fract() == 0.0 && number.abs() < 1e15).then_some(number as i64);
    let from_text = || value.as_str()?.trim().parse().ok();
    value.as_i64().or_else(|| whole(value.as_f64()?)).or_else(from_text).ok_or(INVALID)
}

pub(super) fn count(value: &Value) -> Result<u64, FieldError> {
    integer(value)?.try_into().map_err(|_| "must be greater than or equal to 0")
}

pub(super) fn boolean(value: &Value) -> Result<bool, FieldError> {
    match value {
        Value::Bool(flag) => Ok(*flag),
        Value::String(text) => match text.trim().to_ascii_lowercase().as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(INVALID),
        },
        _ => Err(INVALID),
    }
}

/// `None` for null and for blank text.
pub(super) fn text(value: &Value) -> Result<Option<String>, FieldError> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) if text.len() > MAX_TEXT_BYTES => Err(TOO_LARGE),
        Value::String(text) => Ok((!text.trim().is_empty()).then(|| text.clone())),
        _ => Err(INVALID),
    }
}

/// Reads `value` with `read`, unless it is null.
pub(super) fn nullable<T>(
    value: &Value,
    read: impl Fn(&Value) -> Result<T, FieldError>,
) -> Result<Option<T>, FieldError> {
    if value.is_null() { Ok(None) } else { read(value).map(Some) }
}

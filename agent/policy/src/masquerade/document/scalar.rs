//! Gives a YAML scalar its type, by the YAML 1.1 rules of Go's library.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::Value;
use crate::masquerade::report::quote;

pub fn resolve(text: String, tag: Option<&str>, plain: bool) -> Result<Value, String> {
    let Some(tag) = tag else {
        return Ok(if plain { untagged(text) } else { Value::Text(text) });
    };
    let kind = tag.strip_prefix("tag:yaml.org,2002:").unwrap_or_default();
    let mismatch = format!("{} does not fit its tag; remove the tag", quote(&text));
    match kind {
        "binary" => {
            let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).map_err(|_| mismatch)?;
            Ok(Value::Text(String::from_utf8_lossy(&bytes).into_owned()))
        }
        "null" | "bool" | "int" | "float" => match (kind, untagged(text)) {
            ("null", value @ Value::Null)
            | ("bool", value @ Value::Bool(_))
            | ("int" | "float", value @ (Value::Integer(_) | Value::Number(_))) => Ok(value),
            _ => Err(mismatch),
        },
        _ => Ok(Value::Text(text)),
    }
}

fn untagged(text: String) -> Value {
    match text.as_str() {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => Value::Bool(true),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => Value::Bool(false),
        _ => number(&text).unwrap_or(Value::Text(text)),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let digits = text.replace('_', "");
    if let Some(integer) = integer(&digits) {
        return Some(Value::Integer(integer));
    }
    // Go passes values on as JSON, where a whole float loses its point and becomes an integer.
    let float = digits.parse::<f64>().ok().filter(|float| float.is_finite())?;
    let whole = float.fract() == 0.0 && float.abs() < i64::MAX as f64;
    Some(if whole { Value::Integer(float as i64) } else { Value::Number(text.to_owned()) })
}

fn integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let magnitude = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

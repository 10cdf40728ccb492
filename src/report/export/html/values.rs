//! A captured value as the page holds it: `k` is its kind, and `v` what the filter computes with.

use serde_json::{Map, Value as Json, json};

use crate::fields::{Decoded, TypeLayout};
use crate::text;
use crate::value::Value;

fn plain(value: &Value) -> Json {
    match value {
        Value::Unsigned(number) => json!({"k": "u", "v": number.to_string()}),
        Value::Signed(number) => json!({"k": "s", "v": number.to_string()}),
        Value::Vector(bits) => json!({"k": "v", "v": bits.to_string()}),
        Value::Float(number) => json!({"k": "f", "v": number.to_string().replace("inf", "Infinity")}),
        Value::Bytes(bytes) => json!({"k": "b", "v": text::hex(bytes)}),
        Value::Text(text) => json!({"k": "t", "v": text}),
        Value::Enum(number, name) => json!({"k": "e", "v": number.to_string(), "name": name}),
        Value::Fault(_) => json!({"k": "!"}),
    }
}

/// A leaf is its text, and anything else a list of names and parts.
fn tree(decoded: &Decoded) -> Json {
    match decoded {
        Decoded::Struct(members) => members.iter().map(|(name, it)| json!([name, tree(it)])).collect(),
        Decoded::Array(elements) => (0..).zip(elements).map(|(index, it): (u64, _)| json!([index, tree(it)])).collect(),
        leaf => leaf.to_string().into(),
    }
}

/// With how it is `shown`, or as a `tree`, and with its `parts` by their paths.
pub(super) fn to_json(value: &Value, typed: Option<(&TypeLayout, Decoded)>) -> Json {
    let mut json = plain(value);
    match typed {
        Some((layout, decoded)) if decoded.has_parts() => {
            let (mut parts, mut pending) = (Map::new(), vec![(String::new(), &decoded)]);
            while let Some((path, part)) = pending.pop() {
                match part {
                    Decoded::Struct(members) => {
                        pending.extend(members.iter().map(|(name, it)| (format!("{path}.{name}"), it)))
                    }
                    Decoded::Array(all) => {
                        pending.extend((0..).zip(all).map(|(index, it): (u64, _)| (format!("{path}[{index}]"), it)))
                    }
                    _ => {}
                }
                let selected =
                    layout.slot(&path).filter(|_| !path.is_empty()).and_then(|slot| layout.select(value, Some(slot)));
                parts.extend(selected.map(|selected| (path, plain(&selected))));
            }
            (json["tree"], json["parts"]) = (tree(&decoded), parts.into());
        }
        Some((_, decoded)) => json["shown"] = decoded.to_string().into(),
        // The page spells these out itself.
        None if matches!(value, Value::Unsigned(_) | Value::Signed(_) | Value::Bytes(_)) => {}
        None => json["shown"] = value.quoted().into(),
    }
    json
}

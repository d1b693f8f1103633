//! Finds the config inside a Kubernetes manifest.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    document::{self, Entry, Value, YamlNode},
    report::{ConfigError, Problem, quote},
};

type File = (String, Vec<u8>);

/// The config files in a manifest's ConfigMaps, or none if `bytes` is not a manifest.
///
/// They are the keys `config` and `ip-masq*`. Among several ConfigMaps, those with `ip-masq` in their name count.
pub fn files_in_manifest(name: &str, bytes: &[u8]) -> Result<Option<Vec<File>>, ConfigError> {
    let (documents, broken) = document::all(bytes);
    let is_object = |node: &&YamlNode| node.get("apiVersion").is_some() && node.get("kind").is_some();
    let mut objects = Vec::new();
    for object in documents.iter().filter(is_object) {
        match object.get("items").map(|items| &items.value) {
            Some(Value::List(items)) => objects.extend(items),
            _ => objects.push(object),
        }
    }
    // A bare config may carry a stray `kind`, but an object always has metadata.
    if !objects.iter().any(|object| object.get("metadata").is_some() || is_config_map(object)) {
        return Ok(None);
    }
    broken.map_or_else(|| config_files(name, objects), Err).map(Some).map_err(|problem| problem.in_file(name))
}

pub(super) fn is_config_map(node: &YamlNode) -> bool {
    node.get("kind").and_then(YamlNode::text) == Some("ConfigMap")
}

fn config_files(name: &str, mut objects: Vec<&YamlNode>) -> Result<Vec<File>, Problem> {
    let mut cause = "no object in the manifest has \"kind: ConfigMap\"; check the spelling, or pass another file";
    objects.retain(|object| is_config_map(object));
    if objects.len() > 1 {
        cause = "none of the manifest's ConfigMaps has ip-masq in its name; pass the right one alone";
        objects.retain(|map| {
            map.get("metadata").and_then(|m| m.get("name")?.text()).is_some_and(|n| n.contains("ip-masq"))
        });
    }
    let Some(first) = objects.first() else {
        return Err(Problem::new(0, cause));
    };
    let mut files = Vec::new();
    let mut other_key = None;
    for (map, field) in objects.iter().flat_map(|map| [(map, "data"), (map, "binaryData")]) {
        let Some(Value::Map(entries)) = map.get(field).map(|data| &data.value) else { continue };
        for entry in entries {
            if entry.key == "config" || entry.key.starts_with("ip-masq") {
                files.push(file(name, field, entry)?);
            } else {
                other_key = Some(entry);
            }
            if files.len() > 64 {
                return Err(Problem::new(entry.line, "the manifest holds more than 64 configs; merge some"));
            }
        }
    }
    match (files.is_empty(), other_key) {
        (false, _) => Ok(files),
        (true, Some(entry)) => Err(Problem::new(
            entry.line,
            format!(
                "the ConfigMap has the key {} but not \"config\"; put the config under data.config",
                quote(&entry.key)
            ),
        )),
        (true, None) => Err(Problem::new(first.line, "the ConfigMap has no data; put the config under data.config")),
    }
}

fn file(name: &str, field: &str, entry: &Entry) -> Result<File, Problem> {
    let path = format!("{field}.{}", entry.key);
    let refuse = |cause: &str| Problem::new(entry.line, format!("{} {cause}", quote(&path)));
    let text = match &entry.value.value {
        Value::Text(text) => text.as_str(),
        Value::Null => "",
        _ => return Err(refuse("is not text, so Kubernetes would refuse it; write \"|\" after its colon")),
    };
    if field == "binaryData" {
        let bytes = BASE64_STANDARD.decode(text.trim()).map_err(|_| refuse("is not base64; move it to data"))?;
        Ok((format!("{name} ({path})"), bytes))
    } else if entry.value.literal && !text.starts_with('\u{feff}') {
        // Leading blank lines mean nothing, and make line numbers those of the manifest.
        Ok((name.to_owned(), ("\n".repeat(entry.value.line) + text).into_bytes()))
    } else {
        Ok((format!("{name} ({path})"), text.into()))
    }
}

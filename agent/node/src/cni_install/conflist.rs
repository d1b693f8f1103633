//! berth's part of its conflist. Meshes and administrators add to the same file, and what they add stays. Pure.

use serde_json::{Map, Value, json};

use super::names::PLUGIN;

/// The standard plugins that berth chains, in order, each with the capability that it needs.
const CHAINED: [(&str, &str); 2] = [("portmap", "portMappings"), ("bandwidth", "bandwidth")];
const CAPABILITIES: [&str; 3] = ["ips", "bandwidth", "io.kubernetes.cri.pod-annotations"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conflist {
    /// Every top-level key but `plugins`.
    settings: Map<String, Value>,
    plugins: Vec<Map<String, Value>>,
}

/// Editors on Windows start a file with a byte order mark, which runtimes refuse.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Runtimes match an entry's keys in any letter case.
fn text<'a>(entry: &'a Map<String, Value>, key: &str) -> Option<&'a str> {
    entry.get(key).or_else(|| Some(entry.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?.1))?.as_str()
}

fn new_entry(plugin: &str) -> Map<String, Value> {
    Map::from_iter([("type".into(), plugin.into())])
}

fn declare(entry: &mut Map<String, Value>, capability: &str) {
    match entry.get_mut("capabilities") {
        Some(Value::Object(all)) => all.insert(capability.into(), true.into()),
        _ => entry.insert("capabilities".into(), json!({capability: true})),
    };
}

impl Conflist {
    /// Fails with the reason if a runtime could not load the file. The reason quotes nothing, as entries hold secrets.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let value = serde_json::from_slice(without_bom(bytes)).map_err(|error| format!("it is not JSON: {error}"))?;
        let Value::Object(mut settings) = value else { return Err("it is not a JSON object".into()) };
        let entries = match settings.remove("plugins") {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(entries)) => entries,
            Some(_) => return Err("its `plugins` is not a list".into()),
        };
        let typed = |(entry, place)| match entry {
            Value::Object(entry) if text(&entry, "type").is_some_and(|name| !name.is_empty()) => Ok(entry),
            _ => Err(format!("entry {place} of its `plugins` has no `type`")),
        };
        Ok(Self { settings, plugins: entries.into_iter().zip(1..).map(typed).collect::<Result<_, _>>()? })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut all = self.settings.clone();
        all.insert("plugins".into(), json!(self.plugins));
        format!("{:#}\n", Value::Object(all)).into()
    }

    fn position(&self, plugin: &str) -> Option<usize> {
        self.plugins.iter().position(|entry| text(entry, "type") == Some(plugin))
    }

    pub fn chains(&self, plugin: &str) -> bool {
        self.position(plugin).is_some()
    }

    /// The socket in berth's entry.
    pub fn socket(&self) -> Option<&str> {
        text(&self.plugins[self.position(PLUGIN)?], "socket")
    }

    /// This list with all that berth needs. `has_plugin` gives None where berth cannot tell.
    pub fn repaired(mut self, socket: &str, has_plugin: impl Fn(&str) -> Option<bool>) -> Self {
        // containerd 1.6 cannot delete a pod whose configuration says 1.1.0.
        self.settings.extend([("cniVersion".into(), "1.0.0".into()), ("name".into(), "berth".into())]);
        self.repair_own_entry(socket);
        let mut previous = PLUGIN;
        for (plugin, capability) in CHAINED {
            self.repair_chained_entry(plugin, capability, has_plugin(plugin), previous);
            if self.chains(plugin) {
                previous = plugin;
            }
        }
        self
    }

    /// An entry that has to be added or moved goes behind that of `previous`.
    fn repair_chained_entry(&mut self, plugin: &str, capability: &str, is_installed: Option<bool>, previous: &str) {
        let mut plain = new_entry(plugin);
        declare(&mut plain, capability);
        let is_match = |entry: &Map<String, Value>| text(entry, "type") == Some(plugin);
        self.plugins.iter_mut().filter(|entry| is_match(entry)).for_each(|entry| declare(entry, capability));
        // A missing plugin fails every ADD. An entry with someone's settings is theirs to remove, though.
        self.plugins.retain(|entry| is_installed != Some(false) || *entry != plain);
        // These plugins work on berth's result, so they fail if they run before it.
        let ahead = ..self.position(PLUGIN).unwrap_or_default();
        let mut arrivals: Vec<_> = self.plugins.extract_if(ahead, |entry| is_match(entry)).collect();
        if arrivals.is_empty() && is_installed == Some(true) && !self.chains(plugin) {
            arrivals.push(plain);
        }
        let behind = self.position(previous).map_or(0, |place| place + 1);
        self.plugins.splice(behind..behind, arrivals);
    }

    fn repair_own_entry(&mut self, socket: &str) {
        // A second entry would fail every ADD, because the first has made the interface.
        let mut is_first = true;
        self.plugins.retain(|entry| text(entry, "type") != Some(PLUGIN) || std::mem::take(&mut is_first));
        let place = self.position(PLUGIN).unwrap_or_else(|| {
            self.plugins.insert(0, new_entry(PLUGIN));
            0
        });
        let entry = &mut self.plugins[place];
        entry.insert("socket".into(), socket.into());
        CAPABILITIES.iter().for_each(|capability| declare(entry, capability));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    fn types(list: &Conflist) -> Vec<&str> {
        list.plugins.iter().filter_map(|entry| text(entry, "type")).collect()
    }

    proptest! {
        #[test]
        fn any_chain_is_repaired_in_one_step_and_keeps_its_foreign_entries_in_order(
            chain in vec((select(&[PLUGIN, "portmap", "bandwidth", "tuning", "istio-cni"]), any::<bool>()), 0..7),
            has_portmap: Option<bool>,
            has_bandwidth: Option<bool>,
        ) {
            let entry = |(place, (plugin, is_edited)): (usize, &(&str, bool))| {
                match CHAINED.iter().find(|(name, _)| name == plugin) {
                    Some((_, capability)) if !is_edited => json!({"type": plugin, "capabilities": {*capability: true}}),
                    _ => json!({"type": plugin, "place": place}),
                }
            };
            let file = json!({"plugins": chain.iter().enumerate().map(entry).collect::<Vec<_>>()});
            let before = Conflist::parse(file.to_string().as_bytes()).unwrap();
            let has_plugin = |name: &str| if name == "portmap" { has_portmap } else { has_bandwidth };
            let after = before.clone().repaired("/socket", has_plugin);

            let foreign = |list: &Conflist| -> Vec<_> {
                let is_foreign = |entry: &&Map<_, _>| matches!(text(entry, "type"), Some("tuning" | "istio-cni"));
                list.plugins.iter().filter(is_foreign).cloned().collect()
            };
            prop_assert_eq!(foreign(&after), foreign(&before));
            prop_assert_eq!(types(&after).iter().filter(|name| **name == PLUGIN).count(), 1);
            for (plugin, _) in CHAINED {
                prop_assert!(after.position(plugin).is_none_or(|place| Some(place) > after.position(PLUGIN)));
                prop_assert!(after.chains(plugin) || has_plugin(plugin) != Some(true));
            }
            let reread = Conflist::parse(&after.to_bytes()).unwrap();
            prop_assert_eq!(reread.repaired("/socket", has_plugin), after);
        }
    }
}

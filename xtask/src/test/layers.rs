//! Checks that the agent's imports point one way.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{files_below, workspace};

/// A module may import those of later layers.
const LAYERS: [&[&str]; 5] = [
    &["cli"],
    &["node", "controller", "status", "cni"],
    &["store", "dataplane", "cluster"],
    &["ipam", "policy"],
    &["model"],
];

/// Crates that reach outside the process, and the modules that may name them.
const GATES: [(&[&str], &[&str]); 3] = [
    (&["kube", "k8s_openapi"], &["cluster", "controller"]),
    (&["aya", "rtnetlink", "netlink_packet_route"], &["dataplane"]),
    (&["rusqlite"], &["store"]),
];

pub fn check() -> Result<()> {
    let root = workspace().join("agent/src");
    let mut faults = Vec::new();
    for file in files_below(&root)?.iter().filter(|file| file.extension().is_some_and(|kind| kind == "rs")) {
        let path = file.strip_prefix(&root)?;
        let found = faults_of(path, &fs::read_to_string(file)?);
        faults.extend(found.into_iter().map(|fault| format!("agent/src/{}: {fault}", path.display())));
    }
    ensure!(faults.is_empty(), "imports point the wrong way (see docs/architecture.md):\n{}", faults.join("\n"));
    Ok(())
}

fn faults_of(path: &Path, source: &str) -> Vec<String> {
    let module = path.iter().next().unwrap_or_default().to_string_lossy();
    let layer_of = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let Some(layer) = layer_of(&module) else {
        let is_root = ["lib.rs", "bin"].contains(&&*module);
        return (!is_root).then(|| format!("{module} is in no layer")).into_iter().collect();
    };
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n");
    let mut faults = Vec::new();

    // Enough `super::` lead to the crate's root too.
    let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
    let outside_tests = code.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    let imports = names_after(&code, "crate::").into_iter().chain(names_after(outside_tests, &"super::".repeat(depth)));
    for import in imports.filter(|import| *import != module && layer_of(import).is_some_and(|it| it <= layer)) {
        faults.push(format!("{module} imports {import}"));
    }
    for (crates, modules) in GATES.iter().filter(|(_, modules)| !modules.contains(&&*module)) {
        let used = crates.iter().filter(|name| !names_after(&code, &format!("{name}::")).is_empty());
        faults.extend(used.map(|name| format!("{name} belongs in {}", modules.join(" or "))));
    }
    faults
}

/// The first segment of each path that goes on from `prefix`, also inside braces.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    let word = |text: &'a str| text.trim_start().split(|it| !is_word(it)).next().unwrap_or_default();
    let mut names = Vec::new();
    for (start, _) in code.match_indices(prefix).filter(|(start, _)| !code[..*start].ends_with(is_word)) {
        let rest = &code[start + prefix.len()..];
        names.push(word(rest));
        let mut depth = 0;
        for (index, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (..=0, _) => break,
                (1, '{' | ',') => names.push(word(&rest[index + 1..])),
                _ => {}
            }
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_imports_of_later_layers_pass() {
        for (path, source, expected) in [
            ("store/mod.rs", "use crate::{ipam::{node, Ledger}, model::status, store::x};", None),
            ("store/mod.rs", "// crate::node\nuse super::super_thing; my_kube::x();", None),
            ("node/holds/take.rs", "use super::super::status;", None),
            ("store/mod.rs", "use crate::{\n    model::{a, b},\n    node::Board,\n};", Some("store imports node")),
            ("store/tests.rs", "crate::dataplane::open()", Some("store imports dataplane")),
            ("model/mod.rs", "use super::ipam;", Some("model imports ipam")),
            ("model/net.rs", "use super::super::{cli};", Some("model imports cli")),
            ("node/mod.rs", "use kube::Api;", Some("kube belongs in cluster or controller")),
            ("extra.rs", "", Some("extra.rs is in no layer")),
        ] {
            assert_eq!(faults_of(path.as_ref(), source), Vec::from_iter(expected), "{source}");
        }
    }
}

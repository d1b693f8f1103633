//! `berth crds`.

use std::io::Write;

use anyhow::Result;

use crate::cluster::api;

fn render() -> Result<String> {
    let document = |crd| Ok(format!("---\n{}", serde_saphyr::to_string(&serde_json::to_value(crd)?)?));
    api::crds().into_iter().map(document).collect()
}

pub fn run() -> Result<()> {
    Ok(std::io::stdout().write_all(render()?.as_bytes())?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manifest_ends_with_the_generated_crds() {
        let (_, shipped) = include_str!("../../../deploy/berth.yaml").split_once("`berth crds`.\n").unwrap();
        assert!(shipped == super::render().unwrap(), "replace the end of deploy/berth.yaml with `berth crds`");
    }
}

//! `berth crds`.

use std::io::Write;

use anyhow::Result;
use berth_api::crd;

fn render() -> Result<String> {
    let document = |crd| Ok(format!("---\n{}", serde_saphyr::to_string(&serde_json::to_value(crd)?)?));
    crd::crds().into_iter().map(document).collect()
}

pub fn run() -> Result<()> {
    Ok(std::io::stdout().write_all(render()?.as_bytes())?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_chart_holds_the_generated_crds() {
        assert!(
            include_str!("../../../deploy/chart/files/crds.yaml") == super::render().unwrap(),
            "run `berth crds > deploy/chart/files/crds.yaml`, then `cargo xtask manifests`"
        );
    }
}

//! Renders the manifests in `deploy/` from the Helm chart, and lints what is shipped beside the code.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, say, workspace};
use crate::tools;

const CHART: &str = "deploy/chart";

struct Manifest {
    path: &'static str,
    heading: &'static str,
    arguments: &'static [&'static str],
}

const MANIFESTS: [Manifest; 3] = [
    Manifest {
        path: "deploy/berth.yaml",
        heading: "# berth as the cluster's network plugin: kubectl apply -f deploy/berth.yaml\n\
                  # Nodes need spec.podCIDRs, or the cluster needs a node-block class.\n",
        arguments: &[],
    },
    Manifest {
        path: "deploy/masquerade-only.yaml",
        heading: "# berth in place of ip-masq-agent, beside another network plugin: \
                  kubectl apply -f deploy/masquerade-only.yaml\n\
                  # It reads the ConfigMap kube-system/ip-masq-agent from a volume and never calls the API.\n\
                  # Do not run it beside deploy/berth.yaml, which masquerades too.\n",
        arguments: &["--set=masqueradeOnly=true"],
    },
    Manifest {
        path: "deploy/scheduling.yaml",
        heading: "# Makes each pod that will use a node-block address request berth.dev/ip, so that it is scheduled\n\
                  # only where one is free. Apply it after deploy/berth.yaml. On Kubernetes 1.34 and 1.35 the API\n\
                  # server needs --feature-gates=MutatingAdmissionPolicy=true and\n\
                  # --runtime-config=admissionregistration.k8s.io/v1beta1=true. From 1.36, change v1beta1 to v1.\n",
        arguments: &[
            "--set=scheduling.enabled=true,scheduling.apiVersion=v1beta1",
            "--show-only=templates/scheduling.yaml",
        ],
    },
];

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail if a manifest differs from the chart.
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let linters = tools::for_lint()?;
    if args.check {
        return compare(&linters);
    }
    for manifest in &MANIFESTS {
        fs::write(workspace().join(manifest.path), manifest.render(&linters)?)?;
        say(format!("wrote {}", manifest.path));
    }
    Ok(())
}

/// The lints of the chart, the manifests, the workflows and the dependencies. A unit test of `berth crds` covers
/// the chart's CRDs.
pub fn check() -> Result<()> {
    let linters = tools::for_lint()?;
    say("checking the chart and the manifests");
    for values in ["scheduling.enabled=true,metrics.podMonitor.enabled=true", "masqueradeOnly=true"] {
        linter(&linters, "helm").args(["lint", "--quiet", "--strict", CHART, "--set", values]).run()?;
    }
    compare(&linters)?;
    say("running actionlint");
    linter(&linters, "actionlint").args([".github/workflows/ci.yml", ".github/workflows/release.yml"]).run()?;
    say("running cargo-deny");
    linter(&linters, "cargo-deny").args(["--locked", "check", "licenses", "bans", "sources"]).run()
}

fn compare(linters: &Path) -> Result<()> {
    for manifest in &MANIFESTS {
        let path = manifest.path;
        let shipped = fs::read_to_string(workspace().join(path)).with_context(|| format!("cannot read {path}"))?;
        ensure!(
            shipped == manifest.render(linters)?,
            "{path} differs from the chart: make the change in {CHART}, then run `cargo xtask manifests`"
        );
    }
    Ok(())
}

fn linter(folder: &Path, name: &str) -> Command {
    let mut command = Command::new(folder.join(name));
    command.current_dir(workspace());
    command
}

impl Manifest {
    fn render(&self, linters: &Path) -> Result<String> {
        // Otherwise Helm takes the namespace of the developer's current context.
        let template = ["template", "berth", CHART, "--namespace=kube-system"];
        let rendered = linter(linters, "helm").args(template).args(self.arguments).read()?;
        // Helm's releases differ in the blank lines between documents.
        let lines = rendered.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source: "));
        let body: String = lines.flat_map(|line| [line, "\n"]).collect();
        Ok(format!("{}# Written by `cargo xtask manifests` from {CHART}.\n{body}", self.heading))
    }
}

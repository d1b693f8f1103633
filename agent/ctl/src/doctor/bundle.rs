//! The support archive. It is built from chosen fields, and copies no file and no environment.

use std::{
    fs::{File, OpenOptions},
    io::{IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_proto::findings::Report;
use flate2::{Compression, write::GzEncoder};

use super::report;
use crate::terminal::Output;

const FOLDER: &str = "berth-bundle";
pub const REPORT: &str = "doctor.json";

/// Names and contents.
pub type Contents = Vec<(String, Vec<u8>)>;

/// Opened first, so that a bad path is refused before the work.
pub struct Target(Option<(File, PathBuf)>);

impl Target {
    pub fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            ensure!(!std::io::stdout().is_terminal(), "--bundle - writes an archive; send it to a file with `>`");
            return Ok(Self(None));
        }
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
        let hint = "in the agent's container, use `--bundle -` and redirect it";
        Ok(Self(Some((file.with_context(|| format!("cannot write {} ({hint})", path.display()))?, path.into()))))
    }

    fn write(self, archive: &[u8]) -> Result<()> {
        let Some((mut file, path)) = self.0 else { return Ok(std::io::stdout().write_all(archive)?) };
        file.write_all(archive).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}", path.display());
        Ok(())
    }
}

/// Writes any archive, prints the report unless the archive took standard output, and fails on a fault.
pub fn deliver(
    target: Option<Target>,
    contents: impl FnOnce() -> Result<Contents>,
    report: &Report,
    output: Output,
) -> Result<()> {
    if target.as_ref().is_none_or(|target| target.0.is_some()) {
        report::print(report, output)?;
    }
    if let Some(target) = target {
        target.write(&pack(&contents()?)?)?;
    }
    report::verdict(report)
}

fn pack(contents: &Contents) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, bytes) in contents {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{FOLDER}/{name}"), bytes.as_slice())?;
    }
    Ok(archive.into_inner()?.finish()?)
}

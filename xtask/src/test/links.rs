//! Checks that the manual's links lead somewhere.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{files_below, workspace};

pub fn check() -> Result<()> {
    let mut pages = files_below(&workspace().join("docs"))?;
    pages.retain(|page| page.extension().is_some_and(|kind| kind == "md"));
    pages.extend(["README.md", "CONTRIBUTING.md"].map(|page| workspace().join(page)));
    let mut faults = Vec::new();
    for page in &pages {
        faults.extend(broken(page)?.iter().map(|link| format!("{}: {link}", page.display())));
    }
    ensure!(faults.is_empty(), "these links lead nowhere:\n{}", faults.join("\n"));
    Ok(())
}

fn broken(page: &Path) -> Result<Vec<String>> {
    let text = fs::read_to_string(page)?;
    let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    let leads_somewhere = |link: &str| {
        let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        let has_heading = |text: String| text.lines().filter_map(anchor).any(|it| it == fragment);
        target.exists() && (fragment.is_empty() || fs::read_to_string(target).is_ok_and(has_heading))
    };
    Ok(links.filter(|link| !link.contains("://") && !leads_somewhere(link)).map(String::from).collect())
}

/// As GitHub makes it from a heading.
fn anchor(line: &str) -> Option<String> {
    let heading = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(heading.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_files_and_headings_are_found() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let page = folder.path().join("a.md");
        fs::write(&page, "## `berth` plan, again\n[1](#berth-plan-again) [2](a.md) [3](b.md) [4](a.md#plan)")?;
        assert_eq!(broken(&page)?, ["b.md", "a.md#plan"]);
        Ok(())
    }
}

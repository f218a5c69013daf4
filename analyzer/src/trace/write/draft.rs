//! Writes a file whole or not at all, and never over an input.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

/// A file beside its destination. It is removed unless it is published.
pub struct Draft {
    file: NamedTempFile,
    /// As the user gave it, and with links followed.
    path: PathBuf,
    destination: PathBuf,
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; choose another path", path.display())
}

impl Draft {
    pub fn new(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        if path.to_string_lossy().contains("://") {
            bail!("{} is a URL, and analyze writes only local files; give the path of a file", path.display());
        }
        let destination = path.canonicalize().unwrap_or_else(|_| path.into());
        if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == destination)) {
            bail!("{} is an input file, and those are never overwritten; choose another name", path.display());
        }
        if destination.exists() && !destination.is_file() {
            bail!("{} exists and is not a file; give the name of a file", path.display());
        }
        let folder = destination.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        // Opened like any file, since a temporary one would be its owner's alone to read.
        let create = |draft: &Path| File::options().read(true).write(true).create_new(true).open(draft);
        let file = fs::create_dir_all(folder).and_then(|()| tempfile::Builder::new().make_in(folder, create));
        Ok(Self { file: file.with_context(|| cannot_write(path))?, path: path.into(), destination })
    }

    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    /// What to say of an error in writing to it.
    pub fn failure(&self) -> String {
        cannot_write(&self.path)
    }

    pub fn publish(self) -> Result<()> {
        let synced = self.file.as_file().sync_data();
        let published = synced.and_then(|()| self.file.persist(&self.destination).map_err(|failure| failure.error));
        published.map(drop).with_context(|| cannot_write(&self.path))
    }

    pub fn publish_text(mut self, text: &str) -> Result<()> {
        std::io::Write::write_all(self.file(), text.as_bytes()).with_context(|| self.failure())?;
        self.publish()
    }
}

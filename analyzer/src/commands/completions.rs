//! `analyze completions`

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

use super::output::print;

const AFTER_HELP: &str = "\
Examples:
  # Turn on tab completion in bash; add this line to ~/.bashrc to keep it
  source <(analyze completions bash)";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// The shell that will run the script
    shell: Shell,
}

impl Arguments {
    pub fn run(self, mut analyze: Command) -> Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut analyze, "analyze", &mut script);
        print(&String::from_utf8(script)?).map(|()| ExitCode::SUCCESS)
    }
}

//! The command line, with a file for each command.

mod compare;
mod explain;
mod output;
mod recover;
mod report;
mod share;
mod show;
mod slips;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use output::{complain, print};

/// There is a finding, or a difference.
const FOUND: u8 = 1;
pub(crate) const COULD_NOT: u8 = 2;

/// Names what went wrong in a recorded training run, the most likely cause first.
#[derive(Parser)]
#[command(name = "analyze", version, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(after_help = "Exit status: 0 without a warning or an error, 1 with one, 2 if the job could not be done.")]
struct Cli {
    #[command(flatten)]
    report: report::Arguments,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print a step's tensors as a table, or as CSV
    Show(show::Arguments),
    /// Say where two runs part, and why
    #[command(
        after_help = "Exit status: 0 if the runs agree, 1 if they differ or one crashed, 2 if they could not be \
                            compared."
    )]
    Compare(compare::Arguments),
    /// Pack a run and its report into a zip for a bug report
    Share(share::Arguments),
    /// Write what is sound of a killed or damaged trace as plain Parquet
    Recover(recover::Arguments),
    /// Say what a rule means, how it is decided and how to fix it; or list the rules
    Explain(explain::Arguments),
    /// Print the script that completes these commands in a shell
    Completions { shell: Shell },
}

fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "analyze", &mut script);
    print(&String::from_utf8(script)?).map(|()| ExitCode::SUCCESS)
}

fn could_not(error: anyhow::Error) -> ExitCode {
    complain(&format!("{error:#}"));
    COULD_NOT.into()
}

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    let arguments = slips::with_help_as_a_flag(std::env::args_os().collect());
    let Cli { report, command } = match Cli::try_parse_from(&arguments) {
        Ok(parsed) => parsed,
        Err(error) => {
            // With a command in the wrong place, its flags are unknown too.
            let words: Vec<PathBuf> = arguments.iter().skip(1).map(Into::into).collect();
            let is_first = words.first().is_some_and(|word| Cli::command().find_subcommand(word).is_some());
            match slips::ensure_no_command(&words, &Cli::command()) {
                Err(slip) if error.use_stderr() && !is_first => return could_not(slip),
                _ => error.exit(),
            }
        }
    };
    let done = match command {
        None => slips::ensure_no_command(&report.traces, &Cli::command()).and_then(|()| report.run()),
        Some(Command::Show(arguments)) => arguments.run(),
        Some(Command::Compare(arguments)) => arguments.run(),
        Some(Command::Share(arguments)) => arguments.run(),
        Some(Command::Recover(arguments)) => arguments.run(),
        Some(Command::Explain(arguments)) => arguments.run(),
        Some(Command::Completions { shell }) => completions(shell),
    };
    done.unwrap_or_else(could_not)
}

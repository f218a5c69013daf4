//! `analyze explain`

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::output::print;
use super::values::RuleParser;
use crate::diagnose::rules::RuleId;
use crate::present::explanation;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Markdown,
}

const AFTER_HELP: &str = "\
Examples:
  # List all rules
  analyze explain
  # Explain one rule
  analyze explain vanishing-gradient";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// A rule's id, as shown in a report [default: list all rules]
    #[arg(value_parser = RuleParser, hide_possible_values = true)]
    rule: Option<RuleId>,
    /// Output format
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let render = match self.format {
            Format::Text => explanation::text,
            Format::Markdown => explanation::markdown,
        };
        print(&render(self.rule.map(RuleId::rule))).map(|()| ExitCode::SUCCESS)
    }
}

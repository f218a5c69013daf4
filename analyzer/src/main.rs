//! The `analyze` command.

use traintape_analyzer::commands;
use traintape_analyzer::support::guard;

#[global_allocator]
static ALLOCATOR: guard::CappedAllocator = guard::CappedAllocator;

fn main() -> std::process::ExitCode {
    guard::run(commands::main)
}

//! The `analyze` command.

fn main() -> std::process::ExitCode {
    traintape_analyzer::cli::main()
}

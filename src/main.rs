//! The `guestflow` command.

fn main() -> std::process::ExitCode {
    guestflow::cli::main()
}

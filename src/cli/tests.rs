use std::fs;
use std::path::Path;

use clap::{CommandFactory, Parser};
use tracing::Level;

use super::{Cli, log_filter};

/// Parses each use of guestflow in `text`, which is lines of shell, and returns how many there are.
fn parse_commands(text: &str, origin: &str) -> usize {
    let text = text.replace("\\\n", "").replace("<(", "").replace("bash)", "bash");
    let lines = text.lines().filter(|line| line.contains("guestflow ")).filter_map(shlex::split);
    let mut count = 0;
    for words in lines {
        for command in words.split(|word| ["&&", "||", "|", "&"].contains(&word.as_str())) {
            let Some(start) = command.iter().position(|word| word == "guestflow") else { continue };
            let arguments = command[start..].iter().take_while(|word| !word.trim_start_matches('2').starts_with('>'));
            assert!(Cli::try_parse_from(arguments).is_ok(), "{origin}: {command:?}");
            count += 1;
        }
    }
    count
}

#[test]
fn the_examples_in_the_help_parse() {
    let root = Cli::command();
    for command in root.get_subcommands().chain([&root]) {
        if let Some(examples) = command.get_after_help() {
            assert!(parse_commands(&examples.to_string(), command.get_name()) > 0);
        }
    }
    root.debug_assert();
}

/// tests/docs.rs runs those that need only the example guests.
#[test]
fn the_commands_in_the_manual_parse() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
    let pages = docs.chain([root.join("README.md")]);
    let mut count = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        for block in fs::read_to_string(&page).unwrap().split("```").skip(1).step_by(2) {
            let typed = block.lines().filter(|line| block.starts_with("sh\n") || line.starts_with("$ "));
            count += parse_commands(&Vec::from_iter(typed).join("\n"), &page.to_string_lossy());
        }
    }
    assert!(count > 30, "{count}");
}

#[test]
fn rust_log_combines_with_verbose() {
    let [warn, info, debug] = [Level::WARN, Level::INFO, Level::DEBUG].map(Some);
    for (rust_log, verbosity, expected) in [
        ("", 0, [warn, warn]),
        ("debug", 0, [debug, debug]),
        ("debug", 1, [info, info]),
        ("guestflow::vm=info", 0, [info, None]),
        ("guestflow::vm=warn", 2, [warn, debug]),
        ("a=loud,guestflow::vm=debug,,info", 0, [debug, info]),
        ("a=loud", 0, [warn, warn]),
    ] {
        let filter = log_filter(rust_log, verbosity);
        let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN];
        let finest = |target| levels.into_iter().find(|level| filter.would_enable(target, level));
        assert_eq!(["guestflow::vm::host", "guestflow::probe"].map(finest), expected, "{rust_log} {verbosity}");
    }
}

//! `guestflow completions`, `guestflow man` and `guestflow schema`: what editors, shells and `man` need.

use std::io::Write;

use clap_complete::{Generator, Shell};
use clap_mangen::Man;

use super::print;
use crate::config::SCHEMA;
use crate::error::Result;

const EXIT_STATUS: &str = ".SH EXIT STATUS
.B run
exits with the byte that the guest wrote to port 0xf4, 0 after a power-off or when every vCPU has halted,
124 on time-out, and 134 when the guest crashes.
.B report
exits with 1 when \\-\\-fail\\-if\\-any or \\-\\-fail\\-if\\-none applies.
Every command exits with 125 when guestflow itself fails.
.SH ENVIRONMENT
.TP
.B NO_COLOR
Leaves colours out of the help, and out of what the guest prints to a terminal.
.TP
.B COLUMNS
The width of tables, where output does not go to a terminal.
";

fn built(root: clap::Command) -> clap::Command {
    let mut command = root.bin_name("guestflow").disable_help_subcommand(true);
    command.build();
    command
}

pub(super) fn completions(root: clap::Command, shell: Shell) -> Result<u8> {
    // Some generators panic if a write fails.
    let mut script = Vec::new();
    shell.try_generate(&built(root), &mut script)?;
    print::to_stdout(|out| Ok(out.write_all(&script)?))
}

pub(super) fn schema() -> Result<u8> {
    print::to_stdout(|out| Ok(out.write_all(SCHEMA.as_bytes())?))
}

/// One page, with a section for each command.
pub(super) fn man(root: clap::Command) -> Result<u8> {
    print::to_stdout(|out| {
        let command = built(root);
        let page = Man::new(command.clone()).manual("User Commands");
        page.render_title(out)?;
        page.render_name_section(out)?;
        page.render_synopsis_section(out)?;
        page.render_options_section(out)?;
        examples(&command, out)?;
        command.get_subcommands().try_for_each(|command| section(command, out))?;
        Ok(out.write_all(EXIT_STATUS.as_bytes())?)
    })
}

fn section(command: &clap::Command, out: &mut dyn Write) -> Result<()> {
    let name = command.get_bin_name().unwrap_or_default().to_uppercase();
    writeln!(out, ".SH \"{name}\"")?;
    let own = command.clone().mut_args(|argument| {
        let is_common = argument.is_global_set() || argument.get_id() == "help";
        if is_common { argument.hide(true) } else { argument }
    });
    let usage = command.get_bin_name().unwrap_or_default().replace(" ctl ", " ctl <SOCKET> ");
    let (page, mut roff) = (Man::new(own.bin_name(usage)), Vec::new());
    page.render_description_section(&mut roff)?;
    writeln!(roff, ".PP")?;
    page.render_synopsis_section(&mut roff)?;
    page.render_options_section(&mut roff)?;
    // The parts lose their own headings, but for those of groups of options.
    for line in String::from_utf8_lossy(&roff).lines() {
        match line.strip_prefix(".SH ") {
            Some("DESCRIPTION" | "SYNOPSIS" | "OPTIONS") => {}
            Some(heading) => writeln!(out, ".SS {heading}")?,
            None => writeln!(out, "{line}")?,
        }
    }
    examples(command, out)?;
    command.get_subcommands().try_for_each(|command| section(command, out))
}

fn examples(command: &clap::Command, out: &mut dyn Write) -> Result<()> {
    let Some(examples) = command.get_after_help() else { return Ok(()) };
    Ok(writeln!(out, ".PP\n.nf\n{}\n.fi", examples.to_string().replace('-', "\\-").replace('\'', "\\(aq"))?)
}

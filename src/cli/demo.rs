//! `guestflow demo`.

use std::io::Write;
use std::path::Path;

use super::print;
use super::session::Session;
use crate::config::Config;
use crate::draft::Cleaner;
use crate::error::{Context, Result};
use crate::files;
use crate::recording::Recording;
use crate::report::render::table;
use crate::report::{Filter, Format};

const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/demo.elf"));
const PROBES: &str = include_str!("../../images/demo/probes.toml");
const OUTPUT: &str = "demo.gflow";
const PAGE: &str = "demo.html";
const CONDITION: &str = "size >= 1024";

pub(super) fn run() -> Result<u8> {
    let attempt = format!("cannot make {}", files::temporary_name());
    let folder = tempfile::tempdir().context(&attempt)?;
    let _cleaner = Cleaner::new(folder.path());
    let config = Config::parse(PROBES, folder.path().join("probes.toml"))?;
    std::fs::write(&config.guest.image, GUEST).context(&attempt)?;
    print::say("tracing a small allocator on 2 vCPUs, with this probe file:");
    let indented = PROBES.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n");
    let _ = writeln!(std::io::stderr(), "\n{}", String::from_iter(indented));
    Session { epilogue: Some(show_report), ..Session::default() }.run(&config, Path::new(OUTPUT))
}

fn show_report(recording: &Recording, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "\n$ guestflow report {OUTPUT} --where '{CONDITION}' --limit 3")?;
    table::write(recording.records(&Filter::new().condition(CONDITION))?.take(3), print::width(), out)?;
    recording.export(&Filter::new(), Format::Html, PAGE)?;
    Ok(writeln!(
        out,
        "\nThe recording is in {OUTPUT}. Try next:\n  \
         guestflow calls {OUTPUT} --vcpu 0\n  \
         guestflow stats {OUTPUT} --probe alloc --by size\n  \
         guestflow graph {OUTPUT} --function checksum -o checksum.svg\n  \
         guestflow init YOUR-GUEST.elf\n\n\
         To see it all, open this page in a browser: {}",
        std::path::absolute(PAGE)?.display()
    )?)
}

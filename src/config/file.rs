//! Reading a probe file into a [`Config`].

use std::path::Path;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use super::table::{Entry, entries};
use super::{Config, CpuMode, DEFAULT_MODULE, DiskBus, Firmware, Guest, MAX_STACK, Machine, Mechanism, Module, Probe};
use super::{On, ProbeFile, Ring, Subject, Text, When};
use crate::addr::PhysAddr;
use crate::error::{Error, Result};
use crate::{text, units};

impl Config {
    /// Reads a probe file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        parse(ProbeFile::read(path.as_ref())?)
    }

    /// Parses the text of a probe file. Messages name `path`, and paths in the text are relative to it.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self> {
        parse(ProbeFile::new(path.as_ref(), text))
    }
}

fn parse(source: Arc<ProbeFile>) -> Result<Config> {
    let root = DeTable::parse(&source.text).map_err(|error| syntax_error(&source, &error))?;
    let modules = vec![Module::new(DEFAULT_MODULE)];
    let mut config = Config { source: Some(source.clone()), modules, ..Config::default() };
    let mut probes = Vec::new();
    for entry in entries(root.get_ref(), &source) {
        match entry.key {
            "guest" => config.guest = guest(&entry)?,
            "trace" => module(&entry, &mut config.modules[0])?,
            "flow" => config.flow = Some(super::Flow::parse(&entry)?),
            "module" => {
                for named in entry.table()? {
                    let index = if named.key == DEFAULT_MODULE { 0 } else { config.modules.len() };
                    config.modules.extend((index > 0).then(|| Module::new(named.key)));
                    module(&named, &mut config.modules[index])?;
                }
            }
            "probe" => probes = entry.items().iter().map(probe).collect::<Result<_>>()?,
            _ => return Err(entry.unknown_key("at the top of the file", "")),
        }
    }
    assign(probes, &mut config.modules)?;
    Ok(config)
}

/// The parser's own error, unless it is about a number such as `0X1F`, which flags accept and TOML does not.
fn syntax_error(source: &ProbeFile, error: &toml::de::Error) -> Error {
    let span = error.span().unwrap_or(0..0);
    let (before, after) = source.text.split_at_checked(span.start).unwrap_or_default();
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let start = before.trim_end_matches(is_part).len();
    let end = before.len() + after.len() - after.trim_start_matches(is_part).len();
    let word = &source.text[start..end];
    if let Some(number) = units::parse_number(word).filter(|_| DeValue::parse(word).is_err()) {
        return source.error(start..end, &format!("TOML does not take `{word}`; write {number:#x} or {number}"));
    }
    source.error(span, error.message())
}

/// Puts each probe in the module that it names.
fn assign(probes: Vec<(Probe, Option<Text>)>, modules: &mut Vec<Module>) -> Result<()> {
    let declared = modules.len();
    let mut indexes: rustc_hash::FxHashMap<_, _> = modules.iter().map(|module| module.name.clone()).zip(0..).collect();
    let mut first_undeclared = None;
    for (probe, name) in probes {
        let name = name.unwrap_or_else(|| Text::new(DEFAULT_MODULE));
        let index = *indexes.entry(name.text.clone()).or_insert_with(|| {
            modules.push(Module::new(&name.text));
            first_undeclared.get_or_insert(name);
            modules.len() - 1
        });
        modules[index].probes.push(probe);
    }
    // A module needs no table. But a name without a table beside a table without probes is a typo.
    let unused = modules[1..declared].iter().filter(|module| module.probes.is_empty());
    let unused = Vec::from_iter(unused.map(|module| &module.name));
    let Some(name) = first_undeclared.filter(|_| !unused.is_empty()) else { return Ok(()) };
    Err(name.error(format_args!("unknown module `{}`{}", name.text, text::suggestion(&name.text, unused))))
}

fn guest(table: &Entry<'_>) -> Result<Guest> {
    let mut guest = Guest::default();
    for entry in table.table()? {
        match entry.key {
            "image" => guest.image = entry.path()?,
            "machine" => guest.machine = Some(entry.choice(Machine::NAMES)?),
            "firmware" => guest.firmware = Some(Firmware::parse(&entry.text()?.text, entry.folder())),
            "cpus" => guest.cpus = entry.number()?,
            "memory" => guest.memory = entry.parsed(units::parse_size)?,
            "ring" => guest.ring = entry.choice(Ring::NAMES)?,
            "cmdline" => guest.cmdline = entry.text()?.text,
            "initrd" => guest.initrd = entry.paths()?,
            "kernel_modules" => guest.kernel_modules = entry.paths()?,
            "programs" => guest.programs = entry.paths()?,
            "disk" => guest.set_disks(entry.paths()?),
            "disk_writable" => guest.disk_writable = entry.flag()?,
            "disk_bus" => guest.disk_bus = Some(entry.choice(DiskBus::NAMES)?),
            "cdrom" => guest.cdroms = entry.paths()?,
            "share" => guest.share = entry.paths()?,
            "share_writable" => guest.share_writable = entry.paths()?,
            "command" => guest.command = entry.texts()?.into_iter().map(|word| word.text).collect(),
            "symbols" => guest.set_symbol_files(entry.paths()?),
            "symbols_offset" => guest.symbols_offset = entry.parsed(units::parse_offset)?,
            "flat" => guest.flat = Some(entry.choice(CpuMode::NAMES)?),
            "load_address" => guest.load_address = Some(PhysAddr(entry.number()?)),
            "timeout" => guest.timeout = Some(entry.parsed(super::parse_timeout)?),
            "timer_slowdown" => guest.timer_slowdown = entry.number()?,
            "until" => guest.until = Some(entry.text()?.text),
            "screen" => guest.screen = Some(entry.path()?),
            _ => return Err(entry.unknown_key("in [guest]", "/definitions/guest")),
        }
        guest.check_limits().map_err(|error| entry.error(error))?;
    }
    Ok(guest)
}

fn module(table: &Entry<'_>, module: &mut Module) -> Result<()> {
    for entry in table.table()? {
        let limit = || match entry.number()? {
            0 => Err(entry.error(format_args!("`{}` must be at least 1; for no limit, leave it out", entry.key))),
            limit => Ok(Some(limit)),
        };
        match entry.key {
            "common" => module.common = entry.texts()?,
            "vcpus" => module.vcpus = Some(entry.texts()?),
            "max_hits" => module.max_hits = limit()?,
            "max_records" => module.max_records = limit()?,
            "enabled" => module.enabled = entry.flag()?,
            _ => return Err(entry.unknown_key("in a module", "/definitions/module")),
        }
    }
    Ok(())
}

/// A probe, and the module that it names.
fn probe(table: &Entry<'_>) -> Result<(Probe, Option<Text>)> {
    let (mut probe, mut module) = (Probe::default(), None);
    for entry in table.table()? {
        match entry.key {
            "name" => probe.name = Some(entry.text()?),
            "at" | "watch" | "event" if !probe.at.is_empty() => {
                return Err(entry.error("a probe has one of `at`, `watch` and `event`; make it two probes"));
            }
            "at" => probe.at = entry.texts()?,
            "watch" => (probe.subject, probe.at) = (Subject::Memory, vec![entry.text()?]),
            "event" => (probe.subject, probe.at) = (Subject::Event, vec![entry.text()?]),
            "on" => probe.on = Some(entry.choice(On::NAMES)?),
            "when" => probe.when = entry.choice(When::NAMES)?,
            "if" => probe.condition = Some(entry.text()?),
            "capture" => probe.capture = entry.texts()?,
            "capture_entry" => probe.capture_entry = entry.texts()?,
            "capture_return" => probe.capture_return = entry.texts()?,
            "stack" if entry.number::<u32>()? > MAX_STACK => {
                return Err(entry.error(format_args!("`stack` is past the limit of {MAX_STACK} frames")));
            }
            "stack" => probe.stack = entry.number()?,
            "mechanism" => probe.mechanism = entry.choice(Mechanism::NAMES)?,
            "arm_at" => probe.arm_at = Some(entry.text()?),
            "count_only" => probe.count_only = entry.flag()?,
            "inlined" => probe.inlined = Some(entry.flag()?),
            "once" => probe.once = entry.flag()?,
            "stop" => probe.stop = entry.flag()?,
            "flow" => probe.flow = Some(entry.choice(&[("start", true), ("stop", false)])?),
            "module" => module = Some(entry.text()?),
            _ => return Err(entry.unknown_key("in a probe", "/definitions/probe")),
        }
    }
    if probe.at.is_empty() {
        return Err(table.error("this probe has no site; add one, as in at = \"main\", or a `watch` or an `event`"));
    }
    Ok((probe, module))
}

//! Where packets come from.

use iced_x86::Instruction;

use super::code::Code;
use crate::config::{self, Flow};
use crate::error::{Result, bail};
use crate::probe::jump::Passage;
use crate::recording::Chunker;
use crate::recording::branches::StreamInfo;
use crate::symbols::{CodeRange, Program};
use crate::units;
use crate::vm::{Hold, Vcpu};
use crate::x86::Cpu;

/// A way to make Intel PT packets.
pub(crate) trait Source: Send + Sync {
    fn name(&self) -> &'static str;

    fn schema(&self) -> &'static [Setting];

    /// Whether it works on this host, or why not.
    fn check(&self) -> Result<()>;

    /// Gets ready to follow `ranges`, and returns all the code that its streams may pass through.
    fn prepare(&mut self, ranges: Vec<CodeRange>, settings: &Settings, program: &Program) -> Result<Vec<CodeRange>>;

    /// Some vCPU is traced from now on, or none is.
    fn arm(&self, _: &Code, _: &Hold<'_>, _is_needed: bool) -> Result<()> {
        Ok(())
    }

    /// The sites have changed, perhaps because the guest has written to their code. True if following that took a hold.
    fn follow_rewrites(&self, _: &Code) -> Result<bool> {
        Ok(false)
    }

    /// Starts a stream, on the thread of `vcpu`.
    fn collector<'e>(&'e self, code: &'e Code, vcpu: &Vcpu<'_>) -> Result<(StreamInfo, Box<dyn Collector + 'e>)>;
}

/// One vCPU's part of a [`Source`]. It starts switched off.
pub(crate) trait Collector {
    fn switch(&mut self, is_on: bool) -> Result<()>;

    /// The vCPU has stopped at an instruction, which the VMM is about to carry out.
    fn before(&mut self, cpu: &Cpu, instruction: &Instruction) -> Result<()>;

    /// That instruction has completed, leaving the registers `cpu`.
    fn after(&mut self, _: &Cpu, _: &Instruction) -> Result<()> {
        Ok(())
    }

    /// The same two for an instruction that a stub has logged.
    fn logged(&mut self, _: &Passage<'_>) {}

    /// The vCPU waits at `cpu`, and its packets are to lead all the way there.
    fn suspend(&mut self, _: &Cpu) -> Result<()> {
        Ok(())
    }

    /// It goes on from `cpu`, perhaps after that or after a switch.
    fn go_on(&mut self, _: &Cpu) -> Result<()> {
        Ok(())
    }

    /// The vCPU has stopped for good, at `cpu`.
    fn finish(&mut self, cpu: &Cpu) -> Result<()>;

    /// Passes on its packets: all of them if that `is_due`, and otherwise those that it has no room to keep.
    fn drain(&mut self, chunker: &mut Chunker<'_>, is_due: bool) -> Result<()>;
}

/// One key of `[flow]` that a source takes.
pub(crate) struct Setting {
    pub name: &'static str,
    pub about: &'static str,
    pub default: u64,
    /// Both ends are allowed. A setting from 0 to 1 is a flag, and any other is a size.
    pub range: (u64, u64),
}

pub(super) const SYNC_EVERY: Setting = Setting {
    name: "sync_every",
    about: "bytes between the points at which decoding can start",
    default: 2 << 10,
    range: (2 << 10, 64 << 20),
};

/// A value for each setting of one source.
pub(crate) struct Settings(Vec<(&'static str, u64)>);

impl Settings {
    pub(super) fn get(&self, setting: &Setting) -> u64 {
        self.0.iter().rev().find(|(name, _)| *name == setting.name).map_or(setting.default, |(_, value)| *value)
    }
}

/// The first of `candidates` that works and that `spec` allows, and its settings.
pub(super) fn choose(spec: &Flow, mut candidates: Vec<Box<dyn Source>>) -> Result<(Box<dyn Source>, Settings)> {
    let known = Vec::from_iter(candidates.iter().flat_map(|source| source.schema()).map(|it| (it.name, ())));
    let mut is_chosen = false;
    if let Some(name) = &spec.source {
        let names = candidates.iter().map(|source| (source.name(), Some(source.name()))).chain([("auto", None)]);
        let chosen = config::choose("source", &name.text, &Vec::from_iter(names)).map_err(|error| name.error(error))?;
        candidates.retain(|source| chosen.is_none_or(|chosen| chosen == source.name()));
        is_chosen = chosen.is_some();
    }
    let mut source = candidates.remove(0);
    while let Err(why) = source.check() {
        if candidates.is_empty() {
            bail!("the {} source does not work here: {why}; leave `source` out", source.name());
        }
        source = candidates.remove(0);
    }
    let mut settings = Vec::new();
    for (name, text) in &spec.settings {
        config::choose("setting", name, &known)?;
        let value = units::parse_size(&text.text).map_err(|error| text.error(error))?;
        match source.schema().iter().find(|setting| setting.name.eq_ignore_ascii_case(name)) {
            Some(&Setting { name, range: (least, most), .. }) if !(least..=most).contains(&value) => {
                let [least, most] = [least, most].map(units::size);
                let why = format!("`{name}` must be from {least} to {most} for the {} source", source.name());
                return Err(text.error(why));
            }
            Some(setting) => settings.push((setting.name, value)),
            None if is_chosen => {
                return Err(text.error(format_args!("the {} source has no `{name}`; leave it out", source.name())));
            }
            None => {}
        }
    }
    Ok((source, Settings(settings)))
}

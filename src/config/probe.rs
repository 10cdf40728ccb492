//! Probes and modules as described, before they are matched to a guest.

use super::Text;
use super::callback::{Callback, CallbackResult, Hit};

/// When a probe fires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum When {
    /// Each time execution reaches the instruction.
    #[default]
    Before,
    /// Each time the instruction completes.
    After,
    /// Before and after, as a pair.
    Both,
    /// When the function is entered and when that call returns, as a pair.
    Call,
    /// At the function's entry, each of its other basic blocks, and its exits.
    Blocks,
}

impl When {
    pub(crate) const NAMES: &[(&str, Self)] = &[
        ("before", Self::Before),
        ("after", Self::After),
        ("both", Self::Both),
        ("call", Self::Call),
        ("blocks", Self::Blocks),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, when)| *when == self).map_or("", |(name, _)| name)
    }

    /// Whether the probe's sites are whole functions.
    pub(crate) fn covers_functions(self) -> bool {
        matches!(self, Self::Call | Self::Blocks)
    }
}

/// How a probe gets control.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Mechanism {
    /// A jump wherever that is provably safe, and a trap elsewhere.
    #[default]
    Auto,
    /// A one-byte patch that exits to the VMM.
    Trap,
    /// A jump to generated code, with no exit. A probe with a site that cannot have one is refused.
    Jump,
    /// One of the four debug registers, which leaves the guest's code as it is.
    Hardware,
}

impl Mechanism {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("trap", Self::Trap), ("jump", Self::Jump), ("hardware", Self::Hardware)];
}

/// Which accesses a watchpoint records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum On {
    /// Each write.
    #[default]
    Write,
    /// Each write that leaves another value than it found.
    Change,
    /// Each read and each write.
    Access,
}

impl On {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("write", Self::Write), ("change", Self::Change), ("access", Self::Access)];
}

/// What the texts in a probe's `at` name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum Subject {
    #[default]
    Code,
    Memory,
    Event,
}

/// Where to stop, and what to capture there. Each method matches the probe file's key of the same name.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Probe {
    pub(crate) name: Option<Text>,
    pub(crate) at: Vec<Text>,
    pub(crate) subject: Subject,
    pub(crate) on: Option<On>,
    pub(crate) when: When,
    pub(crate) condition: Option<Text>,
    pub(crate) capture: Vec<Text>,
    pub(crate) capture_entry: Vec<Text>,
    pub(crate) capture_return: Vec<Text>,
    pub(crate) stack: u32,
    pub(crate) mechanism: Mechanism,
    pub(crate) arm_at: Option<Text>,
    pub(crate) count_only: bool,
    pub(crate) once: bool,
    pub(crate) stop: bool,
    pub(crate) inlined: Option<bool>,
    /// Whether it starts or stops the branch trace.
    pub(crate) flow: Option<bool>,
    pub(crate) callback: Option<Callback>,
}

impl Probe {
    /// A probe at a symbol, `symbol+offset`, an address, `file:line` or a glob.
    pub fn at(site: impl Into<String>) -> Self {
        Self::at_each([site])
    }

    /// One probe with several sites.
    pub fn at_each(sites: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { at: sites.into_iter().map(Text::new).collect(), ..Self::default() }
    }

    /// A watchpoint on a variable or a part of one, on `bytes(addr, n)` or on `phys(addr, n)`.
    pub fn watch(memory: impl Into<String>) -> Self {
        Self { subject: Subject::Memory, ..Self::at(memory) }
    }

    /// A probe on `io`, `mmio`, `msr`, `exception`, `interrupt`, `syscall`, `console` or `tracepoint:NAME`.
    pub fn event(event: impl Into<String>) -> Self {
        Self { subject: Subject::Event, ..Self::at(event) }
    }

    /// Sets which accesses a watchpoint records.
    pub fn on(self, on: On) -> Self {
        Self { on: Some(on), ..self }
    }

    /// When it fires, in the probe file's word.
    pub(crate) fn occasion(&self) -> &'static str {
        let on = On::NAMES.iter().find(|(_, on)| *on == self.on.unwrap_or_default());
        match self.subject {
            Subject::Memory => on.map_or("", |(name, _)| name),
            Subject::Event if self.when != When::Call => "event",
            _ => self.when.name(),
        }
    }

    /// Names the probe; by default it is named by its sites.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(Text::new(name)), ..self }
    }

    /// Sets when it fires.
    pub fn when(self, when: When) -> Self {
        Self { when, ..self }
    }

    /// Records a hit only if this expression holds: the probe file's `if`.
    pub fn condition(self, expression: impl Into<String>) -> Self {
        Self { condition: Some(Text::new(expression)), ..self }
    }

    /// Adds expressions to capture, each with an optional `name=` before it.
    pub fn capture(mut self, captures: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.capture.extend(captures.into_iter().map(Text::new));
        self
    }

    /// Adds captures for a function's entry.
    pub fn capture_entry(mut self, captures: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.capture_entry.extend(captures.into_iter().map(Text::new));
        self
    }

    /// Adds captures for a function's return.
    pub fn capture_return(mut self, captures: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.capture_return.extend(captures.into_iter().map(Text::new));
        self
    }

    /// Records a stack of up to this many frames.
    pub fn stack(self, frames: u32) -> Self {
        Self { stack: frames, ..self }
    }

    /// Chooses the mechanism.
    pub fn mechanism(self, mechanism: Mechanism) -> Self {
        Self { mechanism, ..self }
    }

    /// Arms the probe only once execution reaches `site`.
    pub fn arm_at(self, site: impl Into<String>) -> Self {
        Self { arm_at: Some(Text::new(site)), ..self }
    }

    /// Counts hits per site and keeps no records.
    pub fn count_only(self) -> Self {
        Self { count_only: true, ..self }
    }

    /// Removes each site after its first hit.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    /// Stops the guest at each record, while a debugger is attached.
    pub fn stop(self) -> Self {
        Self { stop: true, ..self }
    }

    /// Says whether a function's inlined copies are sites too. By default they are for a name, and not for a glob.
    pub fn inlined(self, covered: bool) -> Self {
        Self { inlined: Some(covered), ..self }
    }

    /// Starts or stops the branch trace of the vCPU at each record.
    pub fn flow(self, starts: bool) -> Self {
        Self { flow: Some(starts), ..self }
    }

    /// Runs `callback` on the vCPU's thread for each record, after the captures.
    ///
    /// An error ends that record's capture and is noted in the record; the guest goes on.
    pub fn callback(self, callback: impl Fn(&mut Hit<'_>) -> CallbackResult + Send + Sync + 'static) -> Self {
        Self { callback: Some(Callback(std::sync::Arc::new(callback))), ..self }
    }
}

/// Probes that are switched and limited together.
#[derive(Debug, Clone)]
#[must_use]
pub struct Module {
    pub(crate) name: String,
    pub(crate) probes: Vec<Probe>,
    pub(crate) common: Vec<Text>,
    pub(crate) vcpus: Option<Vec<Text>>,
    pub(crate) max_hits: Option<u64>,
    pub(crate) max_records: Option<u64>,
    pub(crate) enabled: bool,
}

impl Module {
    /// An empty module, which starts enabled.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            probes: Vec::new(),
            common: Vec::new(),
            vcpus: None,
            max_hits: None,
            max_records: None,
            enabled: true,
        }
    }

    /// A module that covers the flow graph of `function`, with captures for its entry, its other blocks and its exits.
    pub fn from_flow_graph(function: &str, entry: &[&str], blocks: &[&str], exits: &[&str]) -> Self {
        let probe = Probe::at(function).when(When::Blocks).capture(blocks.iter().copied());
        Self::new(function).probe(probe.capture_entry(entry.iter().copied()).capture_return(exits.iter().copied()))
    }

    /// Adds a probe.
    pub fn probe(mut self, probe: Probe) -> Self {
        self.probes.push(probe);
        self
    }

    /// Adds captures that each of the module's probes makes.
    pub fn common(mut self, captures: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.common.extend(captures.into_iter().map(Text::new));
        self
    }

    /// Records on these vCPUs alone.
    pub fn vcpus(self, vcpus: impl IntoIterator<Item = u32>) -> Self {
        Self { vcpus: Some(vcpus.into_iter().map(|vcpu| Text::new(vcpu.to_string())).collect()), ..self }
    }

    /// Disables the module after this many records.
    pub fn max_hits(self, records: u64) -> Self {
        Self { max_hits: Some(records), ..self }
    }

    /// Keeps only the newest records.
    pub fn max_records(self, records: u64) -> Self {
        Self { max_records: Some(records), ..self }
    }

    /// Leaves the module disabled until a program enables it.
    pub fn disabled(self) -> Self {
        Self { enabled: false, ..self }
    }
}

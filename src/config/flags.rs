//! Probes as flags describe them, for `run` and for `ctl add`.

use serde::{Deserialize, Serialize};

use super::probe::{On, Probe, Subject, When};
use super::table::choose;
use crate::error::Result;

#[derive(Debug, Default, clap::Args, Serialize, Deserialize)]
#[command(group = clap::ArgGroup::new("probes").multiple(true))]
pub(crate) struct ProbeFlags {
    /// Add a probe at a symbol, symbol+offset, address, file:line or glob
    #[arg(short, long, group = "probes", value_name = "AT")]
    probe: Vec<String>,
    /// Add a watchpoint on a variable or a part of one, bytes(addr, n) or phys(addr, n)
    #[arg(long, group = "probes", value_name = "EXPR")]
    watch: Vec<String>,
    /// Add a probe on io, mmio, msr, exception, interrupt, syscall, console or tracepoint:NAME
    #[arg(long, group = "probes", value_name = "EVENT")]
    event: Vec<String>,
    /// When the probes of -p fire: before, after, both, call (with args and retval; also for syscall) or blocks
    #[arg(long, requires = "probes", value_parser = |name: &str| when(name).map(|_| name.to_owned()))]
    when: Option<String>,
    /// Which accesses --watch records: write, change or access
    #[arg(long, requires = "watch", value_parser = |name: &str| on(name).map(|_| name.to_owned()))]
    on: Option<String>,
    /// Add a capture to the probes of -p, --watch and --event
    #[arg(long, requires = "probes", value_name = "EXPR")]
    capture: Vec<String>,
    /// Record only those of their hits for which this holds
    #[arg(long = "if", requires = "probes", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Record a stack of up to this many frames with each
    #[arg(long, requires = "probes", value_name = "N")]
    stack: Option<u32>,
    /// Arm them only once execution reaches this site
    #[arg(long, requires = "probes", value_name = "AT")]
    arm_at: Option<String>,
    /// Stop in the debugger at each of their records
    #[arg(long, requires = "probes")]
    pub stop: bool,
}

fn when(name: &str) -> Result<When> {
    choose("`when`", name, When::NAMES)
}

fn on(name: &str) -> Result<On> {
    choose("`on`", name, On::NAMES)
}

impl ProbeFlags {
    /// The text of its first probe.
    pub fn first(&self) -> Option<&String> {
        self.probe.iter().chain(&self.watch).chain(&self.event).next()
    }

    pub fn into_probes(self) -> Result<Vec<Probe>> {
        let (when, on) = (self.when.as_deref().map(when).transpose()?, self.on.as_deref().map(on).transpose()?);
        let watches = self.watch.into_iter().map(|memory| Probe { on, ..Probe::watch(memory) });
        let others = watches.chain(self.event.into_iter().map(Probe::event));
        let mut probes = Vec::from_iter(self.probe.into_iter().map(Probe::at).chain(others));
        let takes_when =
            |probe: &Probe| probe.subject == Subject::Code || probe.at[0].text.eq_ignore_ascii_case("syscall");
        // Where `--when` suits no probe, planning says so.
        let suits_some = probes.iter().any(takes_when);
        for probe in probes.iter_mut().filter(|probe| takes_when(probe) || !suits_some) {
            probe.when = when.unwrap_or_default();
        }
        let complete = |mut probe: Probe| {
            if probe.when == When::Call {
                probe = probe.capture(["args"]).capture_return(["retval"]);
            }
            probe.stop = self.stop;
            probe = self.arm_at.iter().fold(self.condition.iter().fold(probe, Probe::condition), Probe::arm_at);
            probe.capture(&self.capture).stack(self.stack.unwrap_or(0))
        };
        Ok(probes.into_iter().map(complete).collect())
    }
}

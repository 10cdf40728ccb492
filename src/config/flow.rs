//! The branch trace as described, before it is matched to a guest.

use super::Text;
use super::table::Entry;
use crate::error::Result;
use crate::units;

/// Which code to follow instruction by instruction. Each method matches the key of the same name in `[flow]`.
#[derive(Debug, Clone)]
#[must_use]
pub struct Flow {
    pub(crate) ranges: Vec<Text>,
    pub(crate) vcpus: Option<Vec<Text>>,
    pub(crate) source: Option<Text>,
    pub(crate) keep: Option<u64>,
    pub(crate) enabled: bool,
    /// Names, which the source's schema must have, and values as they were written.
    pub(crate) settings: Vec<(String, Text)>,
}

impl Flow {
    /// Follows functions, named plainly or by a glob, and ranges of addresses written as `A..B`.
    pub fn ranges(ranges: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let ranges = ranges.into_iter().map(Text::new).collect();
        Self { ranges, vcpus: None, source: None, keep: None, enabled: true, settings: Vec::new() }
    }

    /// Follows these vCPUs alone.
    pub fn vcpus(self, vcpus: impl IntoIterator<Item = u32>) -> Self {
        Self { vcpus: Some(vcpus.into_iter().map(|vcpu| Text::new(vcpu.to_string())).collect()), ..self }
    }

    /// Chooses `hardware` or `software`. The default, `auto`, takes the first of those that works on the host.
    pub fn source(self, name: &str) -> Self {
        Self { source: Some(Text::new(name)), ..self }
    }

    /// Keeps only the newest bytes of each vCPU's stream.
    pub fn keep(self, bytes: u64) -> Self {
        Self { keep: Some(bytes), ..self }
    }

    /// Sets one of the source's own settings, such as `buffer`.
    pub fn setting(mut self, name: &str, value: u64) -> Self {
        self.settings.push((name.into(), Text::new(value.to_string())));
        self
    }

    /// Leaves the trace stopped until a probe or a program starts it.
    pub fn disabled(self) -> Self {
        Self { enabled: false, ..self }
    }

    pub(super) fn parse(table: &Entry<'_>) -> Result<Self> {
        let mut flow = Self::ranges([""; 0]);
        for entry in table.table()? {
            match entry.key {
                "ranges" => flow.ranges = entry.texts()?,
                "vcpus" => flow.vcpus = Some(entry.texts()?),
                "source" => flow.source = Some(entry.text()?),
                "keep" if entry.text()?.text.eq_ignore_ascii_case("all") => flow.keep = None,
                "keep" => flow.keep = Some(entry.parsed(units::parse_size)?),
                "enabled" => flow.enabled = entry.flag()?,
                "buffer" | "sync_every" => flow.settings.push((entry.key.into(), entry.text()?)),
                "cycles" | "jumps" => flow = flow.setting(entry.key, entry.flag()?.into()),
                _ => return Err(entry.unknown_key("in [flow]", "/definitions/flow")),
            }
        }
        Ok(flow)
    }
}

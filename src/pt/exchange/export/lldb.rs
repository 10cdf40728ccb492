//! A bundle for LLDB's `trace load`, with a trace per thread.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::Export;
use super::elf::ElfFile;
use crate::error::{Context, Result};
use crate::files;
use crate::x86::Bitness;

impl Export<'_> {
    /// Writes `trace.json` and the files that it names into `folder`. A compact bundle has only the code that ran.
    pub fn write_lldb(&self, folder: &Path, is_compact: bool) -> Result<()> {
        fs::create_dir_all(folder).context(format_args!("cannot make the folder {}", folder.display()))?;
        let mut processes = Vec::new();
        for (index, process) in self.processes.iter().enumerate() {
            let (spaces, name) = (&self.trace.spaces, format!("code-{}.elf", Self::pid(index)));
            let whole = (!is_compact).then(|| process.memory.completed(spaces));
            let elf = ElfFile::new(whole.as_ref().unwrap_or(&process.memory), spaces)?;
            self.write_file(&folder.join(&name), |out| Ok(out.write_all(&elf.bytes)?))?;
            let mut threads = Vec::new();
            for (number, thread) in self.threads.iter().enumerate().filter(|(_, thread)| thread.process == index) {
                let name = format!("{}-{}.intelpt_trace", thread.label(), Self::tid(number));
                self.write_file(&folder.join(&name), |out| self.write_packets(thread, out))?;
                threads.push(json!({"tid": Self::tid(number), "iptTrace": name}));
            }
            let start = elf.segments.first().map(|(addr, ..)| addr.to_string());
            let architecture = if process.memory.bitness == Some(Bitness::Bits64) { "x86_64" } else { "i386" };
            processes.push(json!({
                "pid": Self::pid(index),
                "triple": format!("{architecture}-*-linux"),
                "threads": threads,
                "modules": [{"systemPath": name, "file": name, "loadAddress": start}],
            }));
        }
        let description = json!({
            "type": "intel-pt",
            // LLDB decodes only for a CPU that it knows, and these packets have none of this one's errata.
            "cpuInfo": {"vendor": "GenuineIntel", "family": 6, "model": 79, "stepping": 1},
            "processes": processes,
            "tscPerfZeroConversion": {"timeMult": 1, "timeShift": 0, "timeZero": 0},
        });
        self.write_file(&folder.join("trace.json"), |out| Ok(writeln!(out, "{description:#}")?))
    }

    pub(super) fn write_file(&self, path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        self.trace.recording.protect(path)?;
        files::write_whole(path, write)
    }
}

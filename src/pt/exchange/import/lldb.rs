//! Reading LLDB's trace bundles: a JSON file that names the streams and the modules.

use std::fmt::Display;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::findings::Findings;
use super::perf_records::{Attr, Events, Record, SampleId};
use super::perf_sideband::PerfSideband;
use crate::addr::VirtAddr;
use crate::error::{Context, Error, Result};
use crate::pt::Space;
use crate::pt::exchange::perf_format::sample;
use crate::recording::branches::{Processor, StreamInfo, Timing};
use crate::{files, units};

const MAX_DESCRIPTION: u64 = 64 << 20;
const KERNEL_ADDRESS: u64 = 0xffff_ffff_8100_0000;

/// A value in the description, and its path there for messages, such as `cpus[0].id`.
struct Field<'a> {
    value: &'a Value,
    path: String,
    folder: &'a Path,
}

impl<'a> Field<'a> {
    fn error(&self, problem: impl Display) -> Error {
        Error::new(format!("{}: {problem}", if self.path.is_empty() { "the description" } else { &self.path }))
    }

    fn expected(&self, what: &str) -> Error {
        let problem = if self.value.is_null() { "it is missing; give" } else { "it must be" };
        self.error(format_args!("{problem} {what}"))
    }

    fn get(&self, key: &str) -> Result<Self> {
        let value = self.value.as_object().ok_or_else(|| self.expected("an object"))?.get(key).unwrap_or(&Value::Null);
        Ok(Self { value, path: format!("{}.{key}", self.path).trim_start_matches('.').into(), folder: self.folder })
    }

    fn optional(&self, key: &str) -> Result<Option<Self>> {
        Ok(Some(self.get(key)?).filter(|field| !field.value.is_null()))
    }

    fn items(&self) -> Result<Vec<Self>> {
        let items = self.value.as_array().ok_or_else(|| self.expected("a list"))?.iter().enumerate();
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path), folder: self.folder };
        Ok(items.map(item).collect())
    }

    fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    fn number<T: TryFrom<u64>>(&self) -> Result<T> {
        let number = self.value.as_u64().or_else(|| units::parse_number(self.value.as_str()?));
        let what = format!("a whole number of {} bits, plain or in a string", 8 * size_of::<T>());
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| self.expected(&what))
    }

    fn file(&self) -> Result<PathBuf> {
        let path = self.folder.join(self.text()?);
        if path.is_file() { Ok(path) } else { Err(self.error(format_args!("there is no file {}", path.display()))) }
    }

    fn open(&self, found: &mut Findings) -> Result<BufReader<File>> {
        found.binaries.inputs.push(self.file()?);
        Ok(BufReader::new(File::open(self.file()?).map_err(|error| self.error(error))?))
    }
}

pub(super) fn read(description: &Path, found: &mut Findings) -> Result<()> {
    found.binaries.inputs.push(description.into());
    let text = files::read(description, MAX_DESCRIPTION)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let value = serde_json::from_slice(text).context("it is not JSON")?;
    let root = Field { value: &value, path: String::new(), folder: description.parent().unwrap_or(Path::new("")) };
    if root.get("type")?.text()? != "intel-pt" {
        return Err(root.get("type")?.expected("\"intel-pt\""));
    }
    let (cpus, clock) = (root.optional("cpus")?, root.get("tscPerfZeroConversion")?);
    let processor = processor(&root.get("cpuInfo")?)?;
    let mut info = StreamInfo { source: "lldb".into(), processor, ..StreamInfo::default() };
    if cpus.is_some() || !clock.value.is_null() {
        let (mult, shift, zero) = (clock.get("timeMult")?, clock.get("timeShift")?, clock.get("timeZero")?);
        info.timing = Timing { mult: mult.number()?, shift: shift.number()?, zero: zero.number()?, ..Timing::TICKS };
    }

    let processes = root.optional("processes")?.map(|list| list.items()).transpose()?.unwrap_or_default();
    if let Some(kernel) = root.optional("kernel")? {
        if cpus.is_none() || !processes.is_empty() {
            return Err(kernel.error("it needs `cpus`, and no `processes`"));
        }
        let start = kernel.optional("loadAddress")?.map_or(Ok(KERNEL_ADDRESS), |addr| addr.number())?;
        map(&kernel.get("file")?, Space::Shared, start, found)?;
    }
    for process in &processes {
        read_process(process, cpus.is_some(), &info, found)?;
    }
    for cpu in cpus.map(|list| list.items()).transpose()?.unwrap_or_default() {
        let (vcpu, trace) = (cpu.get("id")?.number()?, cpu.get("iptTrace")?.open(found)?);
        found.add_stream(StreamInfo { vcpu, ..info.clone() }, trace)?;
        read_switches(&cpu.get("contextSwitchTrace")?, vcpu, found)?;
    }
    if found.streams.is_empty() {
        return Err(root.error("it has no trace; give `cpus`, or a thread with an `iptTrace`"));
    }
    Ok(())
}

fn processor(cpu: &Field<'_>) -> Result<Processor> {
    let (family, model, stepping) =
        (cpu.get("family")?.number()?, cpu.get("model")?.number()?, cpu.get("stepping")?.number()?);
    match cpu.get("vendor")?.text()? {
        "GenuineIntel" => Ok(Processor { family, model, stepping }),
        "unknown" => Ok(Processor::default()),
        _ => Err(cpu.get("vendor")?.expected("\"GenuineIntel\" or \"unknown\"")),
    }
}

fn read_process(process: &Field<'_>, has_cpus: bool, info: &StreamInfo, found: &mut Findings) -> Result<()> {
    let pid = process.get("pid")?.number()?;
    for thread in process.get("threads")?.items()? {
        let tid = thread.get("tid")?.number()?;
        let Some(trace) = thread.optional("iptTrace")? else { continue };
        if has_cpus {
            return Err(trace.error("a bundle with `cpus` has no trace per thread"));
        }
        let (vcpu, trace) = (found.streams.len() as u32, trace.open(found)?);
        found.add_stream(StreamInfo { vcpu, thread: Some((pid, tid)), ..info.clone() }, trace)?;
    }
    for module in process.get("modules")?.items()? {
        let (system_path, start) = (module.get("systemPath")?, module.get("loadAddress")?.number()?);
        let name = system_path.text()?;
        match module.optional("file")? {
            Some(file) => map(&file, Space::Process(pid), start, found)?,
            // The trace may come from another machine.
            None if system_path.file().is_err() => found.notes.push(format!("there is no code for {name}")),
            None => map(&system_path, Space::Process(pid), start, found)?,
        }
    }
    Ok(())
}

fn map(file: &Field<'_>, space: Space, start: u64, found: &mut Findings) -> Result<()> {
    let binary = found.binaries.elf(&file.file()?).map_err(|error| file.error(error))?;
    found.binaries.map(&binary, space, Some(VirtAddr(start)));
    Ok(())
}

fn read_switches(file: &Field<'_>, cpu: u32, found: &mut Findings) -> Result<()> {
    let events = Events::with(Attr { sample_type: sample::TID | sample::TIME, ..Attr::default() });
    let (mut input, mut records) = (file.open(found)?, Vec::new());
    while let Some(record) = Record::read(&mut input).map_err(|error| file.error(error))? {
        records.push((SampleId { cpu: Some(cpu), ..events.sample_id(&record) }, record));
    }
    PerfSideband { sysroot: file.folder, build_ids: Default::default(), found }.add(records);
    Ok(())
}

//! Making a recording of a trace that something else captured.

mod binary;
mod findings;
mod lldb;
mod perf_file;
mod perf_records;
mod perf_sideband;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use self::binary::Binaries;
use self::findings::{Findings, FoundStream};
use super::perf_format;
use super::scratch::Scratch;
use crate::addr::VirtAddr;
use crate::error::{Context, Result, bail};
use crate::files;
use crate::pt::packet::{Packet, Parser, find_psb};
use crate::recording::branches::{Fact, Processor, StreamInfo};
use crate::recording::{Chunker, Composer, Header, Recording};

/// A decoder's cache grows with each stream that is open at once.
const MAX_STREAMS: usize = 1024;

/// An LLDB trace bundle, a `perf.data` file or a raw Intel PT stream, and what it takes to decode it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Import {
    source: PathBuf,
    image: Option<PathBuf>,
    load_address: Option<VirtAddr>,
    sysroot: PathBuf,
    processor: Option<Processor>,
}

impl Import {
    /// `source` is a bundle's folder, or a file whose contents say what it is. `-` is standard input.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), image: None, load_address: None, sysroot: "/".into(), processor: None }
    }

    /// Code for every address space: that of a raw stream, the kernel of a `perf.data` file, or the guest in either.
    pub fn image(self, path: impl Into<PathBuf>) -> Self {
        Self { image: Some(path.into()), ..self }
    }

    /// Where the image starts, if that is not where it was linked for. A file that is no ELF file or kernel needs it.
    pub fn load_address(self, addr: VirtAddr) -> Self {
        Self { load_address: Some(addr), ..self }
    }

    /// The folder that stands for the root of the machine on which `perf` ran.
    pub fn sysroot(self, folder: impl Into<PathBuf>) -> Self {
        Self { sysroot: folder.into(), ..self }
    }

    /// The Intel CPU that made the trace, whose errata decoding then allows for.
    pub fn cpu(self, family: u16, model: u8, stepping: u8) -> Self {
        Self { processor: Some(Processor { family, model, stepping }), ..self }
    }

    /// Writes the recording to `output`, whole or not at all, and returns it. None of the inputs is overwritten.
    pub fn write(&self, output: impl AsRef<Path>) -> Result<Recording> {
        let (recording, inputs) = self.read_with_inputs()?;
        inputs.iter().try_for_each(|input| files::keep_input(input, output.as_ref()))?;
        files::write_whole(output.as_ref(), |out| recording.copy(out, &()))?;
        Ok(recording)
    }

    /// The recording, as a temporary file.
    pub fn read(&self) -> Result<Recording> {
        Ok(self.read_with_inputs()?.0)
    }

    fn read_with_inputs(&self) -> Result<(Recording, Vec<PathBuf>)> {
        let scratch = Scratch::new()?;
        let mut found = Findings { streams: Vec::new(), scratch, binaries: Binaries::default(), notes: Vec::new() };
        found.binaries.inputs.push(self.source.clone());
        self.read_source(&mut found).context(format_args!("cannot import {}", self.source.display()))?;
        if let Some(image) = &self.image {
            found.binaries.load_image(image, self.load_address)?;
        }
        let inputs = std::mem::take(&mut found.binaries.inputs);
        Ok((self.compose(found)?, inputs))
    }

    fn read_source(&self, found: &mut Findings) -> Result<()> {
        if !self.sysroot.is_dir() {
            bail!("the sysroot {} is not a folder", self.sysroot.display());
        } else if self.source.metadata().is_ok_and(|source| source.file_type().is_char_device()) {
            bail!("it is a device; name a file");
        } else if self.source.is_dir() {
            return lldb::read(&self.source.join("trace.json"), found);
        }
        let file: Box<dyn Read> =
            if self.source == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(&self.source)?) };
        let (mut file, mut start) = (BufReader::new(file), Vec::new());
        file.by_ref().take(64).read_to_end(&mut start)?;
        let text = str::from_utf8(&start).unwrap_or_default();
        let is_json = text.trim_start_matches('\u{feff}').trim_start().starts_with('{');
        if start.starts_with(perf_format::MAGIC) {
            return perf_file::read(start.chain(file), &self.sysroot, found);
        } else if is_json || self.source.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return lldb::read(&self.source, found);
        }
        found.add_stream(StreamInfo { source: "raw".into(), ..StreamInfo::default() }, start.chain(file))?;
        if !scan(&found.streams[0], &found.scratch)?.has_psb {
            bail!(
                "it is no LLDB bundle or perf.data file, and has no PSB packet, at which a raw stream could be decoded"
            );
        } else if self.image.is_none() {
            bail!("a raw stream needs the code that ran; name it with --image");
        }
        Ok(())
    }

    fn compose(&self, found: Findings) -> Result<Recording> {
        if found.streams.len() > MAX_STREAMS {
            bail!("{} has more than the limit of {MAX_STREAMS} streams; trace per CPU", self.source.display());
        }
        let header = Header {
            cpus: found.streams.len() as u32,
            properties: vec![(Header::IMPORTED.into(), self.source.display().to_string())],
            ..Header::of_this_process()
        };
        let mut composer = Composer::new(header)?;
        found.notes.into_iter().for_each(|note| composer.note(note));
        found.binaries.log.facts().try_for_each(|fact| composer.fact(fact))?;
        for (id, stream) in (0..).zip(found.streams) {
            let has_host = self.image.is_some() && scan(&stream, &found.scratch)?.enters_guest();
            let processor = self.processor.unwrap_or(stream.info.processor);
            composer.fact(Fact::Stream(id, StreamInfo { has_host, processor, ..stream.info }))?;
            let mut chunker = Chunker::new(id, |head, bytes| composer.chunk(head, bytes));
            for piece in stream.pieces {
                match piece {
                    Some(place) => found.scratch.read(place, |bytes| chunker.write(bytes))?,
                    None => chunker.gap()?,
                }
            }
        }
        composer.finish(None)
    }
}

/// Whether a stream can be decoded at all, and whether it enters a guest.
#[derive(Default)]
struct PacketScan {
    has_psb: bool,
    /// A PIP says that a guest runs. One damaged bit can say so too, and all other code would then count as the host's.
    seems_in_guest: bool,
    /// A VM exit or a PSB has confirmed it.
    has_guest: bool,
    is_in_psb: bool,
    follows_fup: bool,
}

impl PacketScan {
    fn take(&mut self, packet: Packet) {
        match packet {
            Packet::Psb | Packet::PsbEnd => self.is_in_psb = packet == Packet::Psb,
            Packet::Pip { is_guest, .. } => {
                let agrees = if self.is_in_psb { is_guest } else { self.follows_fup && !is_guest };
                self.has_guest |= self.seems_in_guest && agrees;
                self.seems_in_guest = is_guest;
            }
            _ => {}
        }
        if !packet.is_filler() && !matches!(packet, Packet::Mode { .. } | Packet::Vmcs(_)) {
            self.follows_fup = matches!(packet, Packet::Fup(_));
        }
    }

    fn enters_guest(&self) -> bool {
        self.has_guest || self.seems_in_guest
    }
}

fn scan(stream: &FoundStream, scratch: &Scratch) -> Result<PacketScan> {
    let mut scan = PacketScan::default();
    for place in stream.pieces.iter().flatten() {
        scratch.read(place.clone(), |mut bytes| {
            while let Some(start) = find_psb(bytes).filter(|_| !scan.has_guest) {
                let mut parser = Parser::default();
                (scan.has_psb, bytes) = (true, &bytes[start..]);
                while let Ok((packet, size)) = parser.parse(bytes) {
                    scan.take(packet);
                    bytes = &bytes[size..];
                }
            }
            Ok(())
        })?;
    }
    Ok(scan)
}

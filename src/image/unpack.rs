//! The compression formats of Linux kernels, their modules, and ELF sections.

use std::borrow::Cow;
use std::io::{self, Read};

use object::{CompressedData, CompressionFormat};

use crate::error::{Context, Result, bail};
use crate::units;

const GZIP: &[u8] = &[0x1f, 0x8b];
const XZ: &[u8] = b"\xfd7zXZ\0";
const LZ4_LEGACY: &[u8] = &[0x02, 0x21, 0x4c, 0x18];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

/// What a block of LZ4's legacy format unpacks to, unless it is the last.
const LZ4_BLOCK: usize = 8 << 20;
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

/// The contents of the stream that `packed` starts with, unless they are longer than `limit`.
pub(crate) fn unpack(packed: &[u8], limit: u64) -> Result<Vec<u8>> {
    let unpacked = if packed.starts_with(GZIP) {
        read_limited(flate2::bufread::GzDecoder::new(packed), limit)
    } else if packed.starts_with(XZ) {
        read_limited(lzma_rust2::XzReader::new_mem_limit(packed, false, MAX_XZ_MEMORY_KIB), limit)
    } else if packed.starts_with(ZSTD) {
        zstd::Decoder::with_buffer(packed).and_then(|stream| read_limited(stream.single_frame(), limit))
    } else if let Some(blocks) = packed.strip_prefix(LZ4_LEGACY) {
        lz4_legacy(blocks, limit)
    } else {
        bail!("it is not compressed with gzip, xz, lz4 or zstd; give the uncompressed ELF file");
    };
    let bytes = unpacked.context("its compressed data is truncated or damaged; copy it again")?;
    if bytes.len() as u64 > limit {
        bail!("it unpacks to more than the limit of {}", units::size(limit));
    }
    Ok(bytes)
}

/// The contents of an ELF section, if they have the size that it states. The caller limits that size.
pub(crate) fn unpack_section(section: CompressedData<'_>) -> Option<Cow<'_, [u8]>> {
    let size = section.uncompressed_size;
    let bytes = match section.format {
        CompressionFormat::None => return Some(section.data.into()),
        CompressionFormat::Zlib => read_limited(flate2::bufread::ZlibDecoder::new(section.data), size),
        CompressionFormat::Zstandard => read_limited(zstd::Decoder::with_buffer(section.data).ok()?, size),
        _ => return None,
    };
    bytes.ok().filter(|bytes| bytes.len() as u64 == size).map(Cow::Owned)
}

/// Stops one byte past `limit`, so that the caller can tell a stream that is too long.
fn read_limited(stream: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(limit + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// The format has no end mark, and the kernel's build appends the unpacked size.
fn lz4_legacy(mut rest: &[u8], limit: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, mut block) = (Vec::new(), vec![0; LZ4_BLOCK]);
    while let Some((length, tail @ [_, ..])) = rest.split_first_chunk().filter(|_| bytes.len() as u64 <= limit) {
        let packed;
        (packed, rest) =
            tail.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        let size = lz4_flex::block::decompress_into(packed, &mut block);
        bytes.extend_from_slice(&block[..size.map_err(|cause| io::Error::other(cause.to_string()))?]);
    }
    Ok(bytes)
}

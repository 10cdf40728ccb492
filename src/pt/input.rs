//! A stream's bytes, with one chunk of them in memory at a time.

use super::packet::{Malformed, PSB, Packet, Parser, find_psb};
use crate::recording::{Chunk, Recording};

/// How many bytes are always in view, unless a gap or the end comes first.
const LOOKAHEAD: usize = 256;

/// A place in a stream, with the state in which reading goes on from there.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Mark {
    /// A gap may be empty, so the offset alone does not say which side of it is meant.
    chunk: usize,
    offset: u64,
    progress: Progress,
}

/// What comes next in a stream.
pub(crate) enum Token {
    Packet(Packet),
    /// Bytes that are no packet. What follows is skipped up to a PSB.
    Bad,
    /// Lost bytes. What follows is skipped up to a PSB.
    Gap,
}

/// How far a stream has been read.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Progress {
    pub parser: Parser,
    is_synchronised: bool,
}

pub(crate) struct Input<'r> {
    recording: &'r Recording,
    chunks: &'r [Chunk],
    /// Bytes with no gap among them, which end with those of the chunk before `next_chunk`.
    buffer: Vec<u8>,
    /// The offset in the stream of the buffer's first byte.
    base: u64,
    position: usize,
    next_chunk: usize,
    pub(super) progress: Progress,
}

impl<'r> Input<'r> {
    pub fn new(recording: &'r Recording, stream: u32) -> Self {
        let (start, chunks) = recording.chunks(stream);
        let progress = Progress::default();
        let mut input = Self { recording, chunks, buffer: Vec::new(), base: 0, position: 0, next_chunk: 0, progress };
        // Bytes that `keep` has evicted are no loss.
        if start > 0 && chunks.first().is_some_and(|first| first.head.offset <= start) {
            input.seek(Mark { chunk: 1, offset: start, progress });
        }
        input
    }

    pub fn offset(&self) -> u64 {
        self.base + self.position as u64
    }

    pub(super) fn mark(&self) -> Mark {
        Mark { chunk: self.next_chunk, offset: self.offset(), progress: self.progress }
    }

    pub(super) fn seek(&mut self, mark: Mark) {
        self.buffer.clear();
        (self.base, self.position, self.next_chunk, self.progress) = (mark.offset, 0, mark.chunk, mark.progress);
        let earlier = &self.chunks[..mark.chunk];
        for chunk in &earlier[earlier.partition_point(|chunk| chunk.end() <= mark.offset)..] {
            let bytes = self.read(chunk);
            self.buffer.extend_from_slice(&bytes[mark.offset.saturating_sub(chunk.head.offset) as usize..]);
        }
    }

    /// A chunk that has changed since the file was opened reads as bytes that are no packet.
    fn read(&self, chunk: &Chunk) -> Vec<u8> {
        self.recording.read_chunk(chunk).unwrap_or_else(|_| vec![0xc9; (chunk.end() - chunk.head.offset) as usize])
    }

    /// The bytes in view.
    #[inline]
    pub(super) fn rest(&self) -> &[u8] {
        &self.buffer[self.position..]
    }

    #[inline]
    pub(super) fn skip(&mut self, count: usize) {
        self.position = self.buffer.len().min(self.position + count);
    }

    /// Whether the next chunk goes on where the buffer ends.
    fn continues(&self) -> bool {
        let end = self.base + self.buffer.len() as u64;
        self.chunks.get(self.next_chunk).is_some_and(|next| next.head.offset == end && !next.head.follows_gap)
    }

    #[cold]
    fn load_next(&mut self) {
        let bytes = self.read(&self.chunks[self.next_chunk]);
        self.base += self.position as u64;
        self.buffer.drain(..std::mem::take(&mut self.position));
        self.buffer.extend_from_slice(&bytes);
        self.next_chunk += 1;
    }

    /// The next token, and the offset at which it starts.
    #[inline]
    pub fn next(&mut self) -> Option<(u64, Token)> {
        loop {
            while self.rest().len() < LOOKAHEAD && self.continues() {
                self.load_next();
            }
            let offset = self.offset();
            if self.rest().is_empty() {
                self.base = self.chunks.get(self.next_chunk)?.head.offset;
                (self.position, self.progress) = Default::default();
                self.buffer.clear();
                self.load_next();
                return Some((offset, Token::Gap));
            } else if !self.progress.is_synchronised {
                self.synchronise();
                continue;
            }
            match self.progress.parser.parse(&self.buffer[self.position..]) {
                Ok((packet, size)) if !runs_into_psb(self.rest(), size) => {
                    self.position += size;
                    return Some((offset, Token::Packet(packet)));
                }
                // A capture may end anywhere.
                Err(Malformed::Cut) => self.position = self.buffer.len(),
                Ok(_) | Err(Malformed::Unknown) => {
                    self.position += 1;
                    self.progress = Progress::default();
                    return Some((offset, Token::Bad));
                }
            }
        }
    }

    #[cold]
    fn synchronise(&mut self) {
        // A PSB may straddle two chunks.
        let searched = self.rest().len() - if self.continues() { 4 * PSB.len() } else { 0 };
        let found = find_psb(self.rest()).filter(|start| *start < searched);
        self.progress.is_synchronised = found.is_some();
        self.position += found.unwrap_or(searched);
    }

    /// Whether the last byte of the packet just read, and the next byte, are these.
    pub(super) fn straddles(&self, bytes: [u8; 2]) -> bool {
        self.buffer[self.position.saturating_sub(1)..].starts_with(&bytes)
    }

    /// The packets in view, which stay unread.
    pub(super) fn peek(&self) -> impl Iterator<Item = Packet> {
        let (mut parser, mut rest) = (self.progress.parser, &self.rest()[..self.rest().len().min(LOOKAHEAD / 2)]);
        std::iter::from_fn(move || {
            let (packet, size) = parser.parse(rest).ok()?;
            rest = &rest[size..];
            Some(packet)
        })
    }
}

/// Whether a PSB starts within the first `size` of `bytes`. Then they only seem to be a packet, because of damage.
#[inline]
fn runs_into_psb(bytes: &[u8], size: usize) -> bool {
    matches!(bytes[size..], [0x02, 0x82, ..] | [0x82, 0x02, ..])
        && find_psb(&bytes[..bytes.len().min(size + 2 * PSB.len())]).is_some_and(|start| (1..size).contains(&start))
}

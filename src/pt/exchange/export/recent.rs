//! The end of a stream, for a debugger that decodes it against the live guest's memory.

use std::collections::VecDeque;

use super::ending::{Continuation, encode_end};
use crate::addr::VirtAddr;
use crate::pt::decoder::{Run, Step};
use crate::pt::encoder::{Encoder, Position};
use crate::pt::item::{Event, Problem};
use crate::pt::trace::Stream;

/// The oldest first.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<Block>);

struct Block {
    run: Run,
    start: Position,
    /// Where it led, if that is known.
    to: Option<u64>,
    arrival: Arrival,
}

#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    Plain,
    ByInterrupt,
    AfterLoss,
}

impl Recent {
    /// The last `blocks` runs of instructions in `stream`.
    pub fn of(stream: Stream<'_>, blocks: usize) -> Self {
        let (mut decoder, mut recent, mut arrival) = (stream.decoder(), VecDeque::new(), Arrival::Plain);
        while let Some(step) = decoder.next() {
            match step {
                Step::Ran(run, to) => {
                    let start = Position { ip: run.start, bitness: decoder.view(&run).bitness(), cr3: 0 };
                    recent.push_back(Block {
                        run,
                        start,
                        to,
                        arrival: std::mem::replace(&mut arrival, Arrival::Plain),
                    });
                    recent.drain(..recent.len().saturating_sub(blocks));
                }
                Step::Event(Event::Interrupt(_), _) if arrival == Arrival::Plain => arrival = Arrival::ByInterrupt,
                Step::Event(..) | Step::Error(Problem::LostSideband, _) => {}
                Step::Error(..) => arrival = Arrival::AfterLoss,
            }
        }
        Self(recent)
    }

    /// The first and the last instruction of each run.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = [VirtAddr; 2]> {
        self.0.iter().map(|block| [block.run.start, block.run.last].map(VirtAddr))
    }

    /// As Intel PT, with one PSB and nothing of the host's or of guestflow's.
    pub fn packets(&self) -> Vec<u8> {
        let mut encoder = Encoder::new(u64::MAX).without_cycles();
        for (index, block) in self.0.iter().enumerate() {
            if encoder.position().is_none() {
                encoder.enable(block.start);
            }
            let next = self.0.get(index + 1);
            let follows = next.filter(|next| match next.arrival {
                Arrival::Plain => block.to == Some(next.start.ip),
                arrival => arrival == Arrival::ByInterrupt,
            });
            let continuation = follows.map_or(Continuation::IsSuspended, |next| Continuation::Follows(next.start, 0));
            encode_end(&mut encoder, &block.run, block.to, continuation);
            if next.is_some_and(|next| next.arrival == Arrival::AfterLoss) {
                encoder.overflow();
            }
        }
        encoder.bytes
    }
}

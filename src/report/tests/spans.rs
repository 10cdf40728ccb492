use std::collections::BTreeMap;

use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, Header, Phase, Recording, Row};
use crate::report::{Filter, spans};

/// Calls that return in any order or never, lost enters, doubled records and ranges, with many equal times.
fn random_recording(seed: u64) -> (Recording, usize) {
    let (mut fixture, mut random) = (Fixture::new(Header::default()), fastrand::Rng::with_seed(seed));
    let (probe, op) = (fixture.probe("f"), fixture.field("op"));
    let [enter, leave, marker] =
        [Phase::Enter, Phase::Return, Phase::Marker].map(|it| fixture.site(probe, 16, "f", it));
    let (mut open, mut now, mut calls) = (Vec::<(u64, u64, usize)>::new(), 0, 0);
    for id in 1..300 {
        now += random.u64(..3);
        let vcpu = random.u32(..2);
        match random.u32(..5) {
            0 | 1 => {
                let details =
                    Vec::from_iter([Detail::Id(id)].into_iter().chain(open.last().map(|it| Detail::Parent(it.0))));
                let enters = [0, 1, 1, 1, 2][random.usize(..5)];
                (0..enters).for_each(|_| fixture.row(now, Row { vcpu, details: details.clone(), ..enter.clone() }));
                if random.u32(..8) == 0 {
                    fixture.never_returned(id)
                } else {
                    open.push((id, now, enters))
                }
                calls += enters.min(1);
            }
            2 | 3 if !open.is_empty() => {
                let (id, since, enters) =
                    open.remove(if random.bool() { open.len() - 1 } else { random.usize(..open.len()) });
                let details = vec![Detail::Id(id), Detail::Duration(now - since)];
                (0..enters.max(1))
                    .for_each(|_| fixture.row(now, Row { vcpu, details: details.clone(), ..leave.clone() }));
                calls += usize::from(enters == 0);
            }
            _ => {
                let values = vec![(op, if random.bool() { "push" } else { "pop" }.into())];
                fixture.row(now, Row { vcpu, values, ..marker.clone() });
            }
        }
    }
    (fixture.finish(), calls)
}

#[test]
fn every_record_is_in_one_piece_and_the_spans_of_a_lane_nest() {
    for seed in 0..100 {
        let (recording, calls) = random_recording(seed);
        for (filter, is_whole) in [(Filter::new(), true), (Filter::new().condition("seq % 3 == 0"), false)] {
            let (mut lanes, mut seqs, mut spans) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), 0);
            let walked = spans::walk(&recording, &filter, |piece| {
                seqs.extend([piece.first].into_iter().chain(piece.last).map(|record| record.seq()));
                let span = piece.end_ns.map(|end| (piece.start_ns, end));
                spans += usize::from(span.is_some() && piece.first.phase() != Phase::Marker);
                lanes.entry((piece.first.vcpu(), piece.lane)).or_default().extend(span);
                Ok(())
            });
            seqs.retain(|seq| is_whole || seq % 3 == 0);
            seqs.sort_unstable();
            assert_eq!((walked.unwrap(), &seqs), (seqs.len() as u64, &fixture::seqs(&recording, &filter)), "{seed}");
            assert!(!is_whole || spans == calls, "{seed}: {spans} spans for {calls} calls");
            for lane in lanes.values() {
                // Spans come in the order of their ends, so a later one lies after an earlier one or around it.
                let fits = |(index, later): (usize, &(u64, u64))| {
                    lane[..index]
                        .iter()
                        .all(|earlier| earlier.1 <= later.0 || later.0 < earlier.0 && earlier.1 <= later.1)
                };
                assert!(lane.iter().enumerate().all(fits), "{seed}: {lane:?}");
            }
        }
    }
}

//! Times without the tracer's, and what samples add up to.

use super::{generated, tree_lines, written};
use crate::recording::fixture::{self, Fixture};
use crate::recording::{Detail, Header, Phase, Place, Recording, Row};
use crate::report::{CallTree, Filter, Format, Weight};

/// `outer` takes 900 ns of its own around `quick`, whose 50 ns hold a stall of 3 ms, and `trapped`, which is nearly all exit.
fn recording() -> Recording {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("*");
    let [outer, quick, trapped] = [(16, "outer"), (32, "quick"), (48, "trapped")]
        .map(|(addr, name)| [Phase::Enter, Phase::Return].map(|phase| fixture.site(probe, addr, name, phase)));
    let steps = [
        (0, &outer[0], 1, None),
        (100, &quick[0], 2, None),
        (3_000_150, &quick[1], 2, Some([3_000_050, 3_000_000, 5])),
        (3_000_200, &trapped[0], 3, None),
        (3_040_300, &trapped[1], 3, Some([40_100, 40_000, 200])),
        (3_041_050, &outer[1], 1, Some([3_041_050, 3_040_000, 215])),
    ];
    for (time_ns, row, id, times) in steps {
        let mut details = Vec::from_iter([Detail::Id(id)].into_iter().chain((id > 1).then_some(Detail::Parent(1))));
        details.extend(times.into_iter().flat_map(|[all, tracer, margin]| {
            [Detail::Duration(all), Detail::Overhead(tracer), Detail::Margin(margin)]
        }));
        fixture.row(time_ns, Row { details, ..row.clone() });
    }
    fixture.finish()
}

#[test]
fn net_times_leave_out_the_tracer_and_say_where_it_drowns_them() {
    let (recording, all) = (recording(), Filter::new());
    let stats = recording.stats(&all).unwrap();
    let times = stats
        .functions
        .iter()
        .map(|(name, it)| (name.as_str(), it.net_total_ns, it.net_self_ns, it.net_max_ns, it.self_margin_ns));
    assert_eq!(
        Vec::from_iter(times),
        [("outer", 1050, 900, 1050, 10), ("quick", 50, 50, 50, 5), ("trapped", 100, 100, 100, 200)]
    );
    let table = written(|out| stats.write_tables(9, None, false, out));
    let rows = Vec::from_iter(
        table.lines().skip(1).take(3).map(|line| Vec::from_iter(line.split_whitespace().take(4)).join(" ")),
    );
    assert_eq!(rows, ["outer 1 1.05us 900ns", "trapped 1 100ns? 100ns?", "quick 1 50ns 50ns"]);
    assert!(table.contains("too large for the rest to mean anything") && recording.caveats().is_empty());
    assert_eq!(
        tree_lines(&recording, CallTree::default().net())[2..4],
        ["     50ns    quick()", "   100ns?    trapped()"]
    );
    assert_eq!(recording.caveats().len(), 1);
    let folded = written(|out| recording.profile(&all, Some(Weight::Net))?.write_folded(out));
    assert_eq!(folded, "outer 900\nouter;quick 50\nouter;trapped 100\n");
    assert!(fixture::text(&recording, Format::Flamegraph).contains("<title>quick (50ns, "));
    assert!(fixture::text(&recording, Format::Folded).contains("outer;quick 3000050\n"));
    assert_eq!(recording.count(&all.condition("net_ns < 100")).unwrap(), 1);
}

#[test]
fn samples_count_under_their_callers_once_each() {
    let (recording, expected) = generated::recording(9, 2000, false);
    let stats = recording.stats(&Filter::new()).unwrap();
    // Each generated sample is in `store`, which stands in for the innermost frame of its stack.
    let count = |has: &dyn Fn(&[&str]) -> bool| {
        expected.samples.iter().filter(|(path, _)| has(&path[..path.len() - 1])).map(|(_, count)| count).sum::<u64>()
    };
    for function in generated::FUNCTIONS {
        assert!(stats.inclusive_samples.contains(&(function.into(), count(&|path| path.contains(&function)))));
        let of_edge = count(&|path| path.windows(2).any(|pair| pair == ["parse", function]));
        assert!(stats.sampled_callers.contains(&("parse".into(), function.into(), of_edge)));
    }
}

#[test]
fn samples_name_the_hottest_lines() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("sample");
    let sample = fixture.site(probe, 0, "", Phase::Sample);
    for (addr, line) in [(1, 7), (2, 9), (3, 9)] {
        let place = fixture.place(Place { file: Some("a.c".into()), line: Some(line), ..fixture::place(addr, "f") });
        fixture.row(0, Row { place, ..sample.clone() });
    }
    let lines = fixture.finish().stats(&Filter::new()).unwrap().sampled_lines;
    assert_eq!(Vec::from_iter(lines.iter().map(|it| (it.line, it.count))), [(9, 2), (7, 1)]);
}

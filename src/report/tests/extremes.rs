use super::generated::MARKUP;
use crate::recording::fixture::Fixture;
use crate::recording::{Detail, Header, Phase, Row};
use crate::report::{Filter, Format, Weight};
use crate::value::{FaultKind, Value};

/// No run writes such a file: calls are their own parents, numbers overflow, and names clash or are empty.
#[test]
fn every_export_takes_records_that_contradict_each_other() {
    for seed in 0..20 {
        let (mut fixture, mut random) = (Fixture::new(Header::default()), fastrand::Rng::with_seed(seed));
        let probe = fixture.probe("");
        let sites = Vec::from_iter(Phase::ALL.iter().map(|phase| fixture.site(probe, u64::MAX, MARKUP, *phase)));
        let fields = ["", "op", "OP", "seq", "values.seq", "return"].map(|name| fixture.field(name));
        let values: [Value; 7] = [
            "push".into(),
            "pop".into(),
            u64::MAX.into(),
            i64::MIN.into(),
            f64::NAN.into(),
            Value::Vector(1),
            Value::Fault(FaultKind::NotRam.into()),
        ];
        for index in 0..200 {
            let [id, parent, duration] = [(); 3].map(|()| [0, 1, 2, u64::MAX][random.usize(..4)]);
            let mut details =
                vec![Detail::Id(id), Detail::Parent(parent), Detail::Duration(duration), fixture.stack(&[])];
            details.retain(|_| random.u32(..4) > 0);
            let values = (0..3).map(|_| (fields[random.usize(..6)], values[random.usize(..7)].clone())).collect();
            let site = sites[random.usize(..sites.len())].clone();
            fixture.row(if index < 150 { index / 9 } else { u64::MAX }, Row { values, details, ..site });
        }
        fixture.never_returned(1);
        let (recording, all) = (fixture.finish(), Filter::new());
        for format in [Format::Parquet, Format::Perfetto, Format::Html] {
            assert_eq!(recording.export_to(&all, format, &mut Vec::new()).unwrap(), 200, "{format:?}");
        }
        for weight in [Weight::Samples, Weight::Stacks, Weight::Calls, Weight::Hits] {
            let profile = recording.profile(&all, Some(weight)).unwrap();
            let svg = super::written(|out| profile.write_folded(&mut Vec::new()).and(profile.write_svg(out)));
            assert!(svg.ends_with("</svg>\n") && !svg.contains("<img") && !svg.contains("NaN"));
        }
    }
}

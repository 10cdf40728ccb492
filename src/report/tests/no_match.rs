//! What is said of a filter that matches nothing.

use fastrand::Rng;

use super::language::{expression, recording as varied};
use super::returns::recording;
use crate::recording::Phase;
use crate::report::Filter;

#[test]
fn a_filter_that_cannot_match_is_told_from_one_that_happens_not_to() {
    let (recording, new, by) = (recording(), Filter::new, |text| Filter::new().condition(text));
    for (filter, is_impossible, words) in [
        (new().probe("open").probe("free"), true, "`--probe open` and `--probe free` at once; for either, add --any"),
        (
            new().seq(1..).phase(Phase::Enter).phase(Phase::Return),
            true,
            "match `--phase enter` and `--phase return` at",
        ),
        (new().vcpu(0..=0).vcpu(1..=1), true, "--any"),
        (new().vcpu(2..), true, "the guest had 2 vCPUs"),
        (new().at("open").at("free"), true, "--any"),
        (new().probe("free").phase(Phase::Return), true, "--any"),
        (
            by("retval == 1 && seq > 0 && retval == 2"),
            true,
            "`retval == 1` and `retval == 2` at once; for either, join them with `||`",
        ),
        (by("retval > 5 && retval < 6"), true, "`||`"),
        (by(r#"block == 64 && path == "/etc""#), true, "`||`"),
        (by("block < 0"), true, "unsigned, so put it in `i32(..)`"),
        (by("path == 5"), true, "`path == 5`"),
        (by(r#"probe == "opne""#), true, r#"did you mean "open"?"#),
        (by(r#"module == "none""#), true, "`module == "),
        (by("duration_ns > 0").phase(Phase::Enter), true, "--any"),
        (by("1").invert(), true, "no record can fail"),
        (new().seq(1..).invert(), false, "every record passes"),
        (by(r#"path == "/ect" && retval < 0"#), false, r#"no record matches `path == "/ect"`; did you mean "/etc"?"#),
        (
            by(r#"path == "/etc" && retval == 3"#),
            false,
            r#"though `path == "/etc"` matches 1, `retval == 3` matches 1"#,
        ),
        (by("retval > 5 && retval < 7"), false, "no record matches `retval > 5`"),
        (by("i64(block) < 0"), false, "no record matches"),
        (new().vcpu(1..=1), false, "no record matches `--vcpu 1`"),
        (new().phase(Phase::Marker), false, "no record matches `--phase marker`"),
        (by("never_returned"), false, "no record matches"),
    ] {
        let said = recording.explain_no_match(&filter).unwrap();
        assert_eq!((recording.count(&filter).unwrap(), said.is_impossible), (0, is_impossible), "{}", said.why);
        assert!(said.why.contains(words), "{}", said.why);
    }
}

#[test]
fn no_filter_that_has_a_match_is_called_impossible() {
    let (recording, random, mut verdicts) = (varied(), &mut Rng::with_seed(5), [0; 2]);
    for _ in 0..1500 {
        let filter = Filter::new().condition(expression(random, 2));
        let filter = if random.u8(..5) == 0 { filter.invert() } else { filter };
        let Ok(count) = recording.count(&filter) else { continue };
        let is_impossible = recording.explain_no_match(&filter).unwrap().is_impossible;
        assert!(count == 0 || !is_impossible, "{filter:?}");
        verdicts[usize::from(is_impossible)] += 1;
    }
    assert!(verdicts.iter().all(|count| *count > 50), "{verdicts:?}");
}

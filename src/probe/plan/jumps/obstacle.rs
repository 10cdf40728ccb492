//! Why a site cannot be a jump.

/// Why a site needs a trap, in words that go on from "because".
pub(crate) type Obstacle = &'static str;

/// Fails with the first of `obstacles` that applies.
pub(crate) fn first_obstacle<const N: usize>(obstacles: [(bool, Obstacle); N]) -> Result<(), Obstacle> {
    obstacles.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, obstacle)| Err(obstacle))
}

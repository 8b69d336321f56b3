//! Finding room for a lane in the tables that all runs share.

use agent_run_matcher::event::Extent;

/// The first place for `len` elements among the `taken` ranges, below `capacity`. Index 0 means
/// nothing, and is never given out.
pub fn find(taken: impl Iterator<Item = [u32; 2]>, len: usize, capacity: u32) -> Option<[u32; 2]> {
    let (len, mut taken) = (u32::try_from(len).ok()?, Vec::from_iter(taken));
    taken.sort_unstable();
    let mut first = 1_u32;
    for [start, end] in taken {
        if first.checked_add(len)? <= start {
            break;
        }
        first = first.max(end);
    }
    Some([first, first.checked_add(len)?]).filter(|[_, end]| *end <= capacity)
}

/// How many cells and matches these take, each lane counted once.
pub fn used(mut extents: Vec<Extent>) -> [u32; 2] {
    extents.sort_unstable_by_key(|extent| extent.cells);
    extents.dedup();
    let len = |[start, end]: [u32; 2]| end - start;
    extents
        .iter()
        .fold([0, 0], |[cells, matches], it| [cells + len(it.cells), matches + len(it.matches)])
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn a_place_overlaps_nothing_and_reuses_a_gap() {
        let taken = || [[10, 20], [1, 4], [10, 20], [0, 0], [26, 30]].into_iter();
        assert_eq!(find(taken(), 6, 40), Some([4, 10]));
        assert_eq!(find(taken(), 7, 40), Some([30, 37]));
        assert_eq!(find(taken(), 11, 40), None);
        assert_eq!(find(taken(), usize::MAX, 40), None);
    }
}

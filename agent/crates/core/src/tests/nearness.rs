//! How near a chip is to separation.

use super::*;

fn texts(bench: &mut Bench) -> Vec<String> {
    bench.chip().counts.iter().map(ToString::to_string).collect()
}

#[test]
fn a_count_is_shown_until_it_expires_separates_the_chip_or_is_cleared() {
    let mut bench = Bench::new();
    let after_one = [
        "1 of 2 in 24 h: one more 80E01801 separates it for good",
        "1 of 3 in 24 h: 2 more 80E01801 separate it for 48 h",
    ];
    assert_eq!(texts(bench.tick().blip(0, TWO_STRIKES)), after_one);
    assert_eq!(texts(bench.restart().tick()), after_one);
    assert!(texts(bench.skip(24 * HOUR)).is_empty());
    assert_eq!(texts(bench.blip(0, TWO_STRIKES)), after_one);
    assert!(bench.blip(0, TWO_STRIKES).separated());
    assert!(texts(&mut bench).is_empty());
    bench.act(0, Action::Release).unwrap();
    assert!(texts(&mut bench).is_empty());
}

#[test]
fn one_more_is_shown_exactly_when_one_more_separates_the_chip() {
    let mut separations = 0;
    for code in [TWO_STRIKES, 0x80E1_8005, 0x80E1_8402] {
        let mut bench = Bench::new();
        bench.tick();
        for hours in [1, 30, 13, 13, 5, 20, 2, 2, 25, 23, 1, 1] {
            let is_near =
                bench.skip(hours * HOUR).chip().counts.iter().any(|it| it.remaining() == 1);
            assert_eq!(bench.blip(0, code).separated(), is_near, "{code:X} after {hours} h");
            if is_near {
                separations += 1;
                bench.act(0, Action::Release).unwrap();
            }
        }
    }
    assert!(separations >= 6);
}

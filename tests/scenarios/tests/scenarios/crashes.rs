//! A function dies just after a write. `tests/sweep` mixes that with every other fault.

use std::cell::Cell;
use std::rc::Rc;

use crate::prelude::*;

/// Returns whether the failover had that many writes.
fn fail_over_and_die_after(fatal: u32) -> bool {
    let mut story = Story::new(spec(2, json!({})), &[PLENTY]);
    story.scale(2).run(minutes(6));
    let writes = Rc::new(Cell::new(0));
    let counter = Rc::clone(&writes);
    story.intercept(move |call, _| {
        counter.set(counter.get() + u32::from(call.writes));
        if call.writes && counter.get() == fatal { Fate::LandAndDie } else { Fate::Succeed }
    });
    story.set_spot(0).run(seconds(20)).world().interceptor = None;
    story.run(minutes(9));
    assert_eq!((story.ready(), story.nodes(), story.ever_launched()), (2, (0, 2), 4), "after write {fatal}");
    writes.get() >= fatal
}

#[test]
fn a_failover_at_the_cap_survives_a_crash_after_each_of_its_writes() {
    assert!((1..).take_while(|fatal| fail_over_and_die_after(*fatal)).count() > 15);
}

//! Named scenarios that share one slow fixture, such as a cluster. See [`scenarios!`](crate::scenarios!).

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

/// If set, a list of scenarios runs only those whose full names contain this text, and what they come after.
pub const SELECT: &str = "BERTH_SCENARIO";
/// If set, a list of scenarios prints its full names, each after [`LISTED`], and starts nothing.
pub const LIST: &str = "BERTH_LIST_SCENARIOS";
pub const LISTED: &str = "scenario: ";
/// How the name of a test that runs a list of scenarios ends.
pub const TEST_SUFFIX: &str = "::scenarios";
/// Each failure may have waited for minutes, and this many probably share a cause.
const MAX_FAILURES: usize = 3;

/// Defines a test that calls a set-up function once, and runs scenarios on the fixture that it returns.
///
/// | Stage | Its scenarios run | Each takes |
/// |---|---|---|
/// | `together` | side by side | `&Fixture` |
/// | `in_turn` | one by one | `&Fixture` or `&mut Fixture` |
/// | `after_all_above` | one by one, and each needs every scenario above it | the same |
///
/// A scenario must pass both in the whole list and alone on a new fixture. If it builds on what others leave
/// behind, it names them with `after`, and they then run first.
///
/// ```no_run
/// use berth_tests::{cluster::Rig, scenarios};
///
/// scenarios! {
///     claims_bind(Rig::start) {
///         together { a_class_is_accepted }
///         in_turn { a_claim_binds after [a_class_is_accepted] }
///     }
/// }
/// # fn a_class_is_accepted(_: &Rig) {}
/// # fn a_claim_binds(_: &mut Rig) {}
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! scenarios {
    ($test:ident($set_up:expr) {
        $($stage:ident { $($($segment:ident)::+ $(after [$($need:ident),+ $(,)?])?),+ $(,)? })+
    }) => {
        mod $test {
            use super::*;

            #[test]
            fn scenarios() {
                $crate::scenarios::List::new(module_path!(), $set_up)
                    $(.$stage(&[$((
                        &[$(stringify!($segment)),+],
                        &[$($(stringify!($need)),+)?],
                        |fixture| $($segment)::+(fixture),
                    )),+]))+
                    .run();
            }
        }
    };
}

/// The segments of a scenario's path, the function names of the scenarios that it needs, and its function.
pub type Entry<F> = (&'static [&'static str], &'static [&'static str], F);

enum Body<T> {
    /// With the number of its stage, whose scenarios run side by side.
    Shared(usize, fn(&T)),
    Exclusive(fn(&mut T)),
}

struct Scenario<T> {
    path: &'static [&'static str],
    /// Indexes of earlier scenarios.
    needs: Vec<usize>,
    body: Body<T>,
}

/// What [`scenarios!`](crate::scenarios!) builds.
pub struct List<T> {
    name: &'static str,
    set_up: fn() -> T,
    scenarios: Vec<Scenario<T>>,
}

impl<T: Sync> List<T> {
    pub fn new(module: &'static str, set_up: fn() -> T) -> Self {
        Self { name: module.split_once("::").map_or(module, |(_suite, name)| name), set_up, scenarios: Vec::new() }
    }

    pub fn together(mut self, entries: &[Entry<fn(&T)>]) -> Self {
        let stage = self.scenarios.len();
        for &(path, needs, run) in entries {
            self.scenarios.push(Scenario { path, needs: self.find(needs, stage), body: Body::Shared(stage, run) });
        }
        self
    }

    pub fn in_turn(mut self, entries: &[Entry<fn(&mut T)>]) -> Self {
        for &(path, needs, run) in entries {
            let needs = self.find(needs, self.scenarios.len());
            self.scenarios.push(Scenario { path, needs, body: Body::Exclusive(run) });
        }
        self
    }

    pub fn after_all_above(mut self, entries: &[Entry<fn(&mut T)>]) -> Self {
        for &(path, _, run) in entries {
            let needs = (0..self.scenarios.len()).collect();
            self.scenarios.push(Scenario { path, needs, body: Body::Exclusive(run) });
        }
        self
    }

    /// The indexes of the scenarios with these function names, among the first `finished`.
    fn find(&self, names: &[&str], finished: usize) -> Vec<usize> {
        let find = |name: &&str| {
            let index = self.scenarios[..finished].iter().position(|it| it.path.last() == Some(name));
            index.unwrap_or_else(|| panic!("`after` names {name}, but no such scenario ends earlier in {}", self.name))
        };
        names.iter().map(find).collect()
    }

    fn full_name(&self, index: usize) -> String {
        format!("{}::{}", self.name, self.scenarios[index].path.join("::"))
    }

    /// The scenarios whose full names contain `filter`, and all that they need, in order.
    fn select(&self, filter: &str) -> Vec<usize> {
        let all = 0..self.scenarios.len();
        let mut is_selected: Vec<bool> = all.clone().map(|index| self.full_name(index).contains(filter)).collect();
        for index in all.clone().rev() {
            if is_selected[index] {
                self.scenarios[index].needs.iter().for_each(|need| is_selected[*need] = true);
            }
        }
        all.filter(|index| is_selected[*index]).collect()
    }

    pub fn run(self) {
        match env::var_os(LIST) {
            Some(_) => (0..self.scenarios.len()).for_each(|index| println!("\n{LISTED}{}", self.full_name(index))),
            None => self.run_matching(&env::var(SELECT).unwrap_or_default()),
        }
    }

    /// A failure does not hide the scenarios after it, except those that need it.
    fn run_matching(&self, filter: &str) {
        let selected = self.select(filter);
        assert!(!selected.is_empty(), "no scenario of {} has {filter:?} in its name", self.name);
        let mut fixture = (self.set_up)();
        let (mut failed, mut not_run) = (Vec::new(), Vec::new());
        let share_a_stage = |one: &usize, other: &usize| {
            let bodies = (&self.scenarios[*one].body, &self.scenarios[*other].body);
            matches!(bodies, (Body::Shared(one, _), Body::Shared(other, _)) if one == other)
        };
        for batch in selected.chunk_by(share_a_stage) {
            let (ready, blocked): (Vec<usize>, Vec<usize>) = batch.iter().partition(|index| {
                let has_passed = |need| !failed.contains(need) && !not_run.contains(need);
                failed.len() < MAX_FAILURES && self.scenarios[**index].needs.iter().all(has_passed)
            });
            not_run.extend(blocked);
            failed.extend(self.run_batch(&ready, &mut fixture));
        }
        // The fixture is dropped during this panic, which makes it print its logs.
        let [failed, not_run] =
            [failed, not_run].map(|all| all.into_iter().map(|index| self.full_name(index)).collect::<Vec<_>>());
        assert!(failed.is_empty(), "these scenarios failed: {failed:#?}\nso these were not run: {not_run:#?}");
    }

    /// Runs one exclusive scenario, or shared ones side by side. Returns those that failed.
    fn run_batch(&self, batch: &[usize], fixture: &mut T) -> Vec<usize> {
        if let [only] = *batch
            && let Body::Exclusive(run) = self.scenarios[only].body
        {
            return Vec::from_iter((!self.passes(only, || run(fixture))).then_some(only));
        }
        let fixture = &*fixture;
        thread::scope(|scope| {
            let start = |&index: &usize| {
                let Body::Shared(_, run) = self.scenarios[index].body else { unreachable!("it has its own batch") };
                let builder = thread::Builder::new().name(self.scenarios[index].path.join("::"));
                let work = move || (!self.passes(index, || run(fixture))).then_some(index);
                builder.spawn_scoped(scope, work).expect("a thread can start")
            };
            let running: Vec<_> = batch.iter().map(start).collect();
            running.into_iter().filter_map(|thread| thread.join().expect("panics are caught")).collect()
        })
    }

    fn passes(&self, index: usize, run: impl FnOnce()) -> bool {
        let start = Instant::now();
        let passed = catch_unwind(AssertUnwindSafe(run)).is_ok();
        let (name, outcome) = (self.scenarios[index].path.join("::"), if passed { "ok" } else { "FAILED" });
        println!("scenario {name} ... {outcome} in {:.1?}", start.elapsed());
        passed
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    thread_local!(static RAN: RefCell<String> = const { RefCell::new(String::new()) });

    fn note(letter: char) {
        RAN.with_borrow_mut(|ran| ran.push(letter));
    }

    /// What ran, and whether the test passed.
    fn run(list: &List<()>, filter: &str) -> (String, bool) {
        let passed = catch_unwind(AssertUnwindSafe(|| list.run_matching(filter))).is_ok();
        (RAN.take(), passed)
    }

    fn list(first: fn(&mut ())) -> List<()> {
        List::new("suite::list", || note('+'))
            .in_turn(&[
                (&["file", "one"], &[], first),
                (&["two"], &[], |()| note('2')),
                (&["three"], &["one"], |()| note('3')),
                (&["four"], &["three"], |()| note('4')),
            ])
            .after_all_above(&[(&["five"], &[], |()| note('5'))])
    }

    #[test]
    fn a_name_runs_its_scenario_after_what_it_needs_and_nothing_else() {
        let list = list(|()| note('1'));
        for (filter, ran) in [("", "+12345"), ("list::two", "+2"), ("four", "+134"), ("five", "+12345")] {
            assert_eq!(run(&list, filter), (ran.into(), true), "{filter}");
        }
        assert_eq!(run(&list, "six"), (String::new(), false));
    }

    #[test]
    fn a_failure_fails_the_test_and_stops_only_what_needs_it() {
        assert_eq!(run(&list(|()| panic!("on purpose")), ""), ("+2".into(), false));
        let list = List::new("suite::list", || ())
            .together(&[(&["good"], &[], |()| ()), (&["bad"], &[], |()| panic!("on purpose"))])
            .in_turn(&[(&["one"], &["good"], |()| note('1')), (&["two"], &["bad"], |()| note('2'))]);
        assert_eq!(run(&list, ""), ("1".into(), false));
    }

    #[test]
    #[should_panic(expected = "no such scenario ends earlier")]
    fn a_scenario_cannot_need_one_that_runs_beside_it() {
        List::new("suite::list", || ()).together(&[(&["one"], &[], |()| ()), (&["two"], &["one"], |()| ())]);
    }
}

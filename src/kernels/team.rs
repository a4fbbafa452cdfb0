//! A thread's helpers. It leads, and posts work on a board, from which all take runs of tasks.
//! Nobody waits for a thread that holds no task, so one that the system has put aside holds up
//! little. A parallel region of OpenMP's would wait for each of its threads.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

/// A thread with nothing to do spins for this long, and then parks.
const SPIN: Duration = Duration::from_micros(100);
/// As large as a main thread's, since tasks may call libtorch.
const STACK_SIZE: usize = 8 << 20;

type Work<'a> = &'a (dyn Fn(Range<usize>) + Sync);

struct Job<'a> {
    count: usize,
    work: Work<'a>,
}

#[derive(Default)]
#[repr(align(128))]
struct Board {
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    /// It lives while any task is unfinished.
    job: AtomicPtr<Job<'static>>,
}

#[derive(Default)]
struct Team {
    /// The leader's, and then one for each thread, where a task of the leader's posts its own work.
    boards: Vec<Board>,
    is_over: AtomicBool,
    has_panicked: AtomicBool,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    change: Condvar,
}

#[derive(Clone, Copy)]
struct Member {
    team: *const Team,
    number: usize,
    /// Where it may post. Within a task of a task, it works alone.
    board: Option<usize>,
}

thread_local! {
    static MEMBER: Cell<Option<Member>> = const { Cell::new(None) };
    static HELPERS: RefCell<Option<Helpers>> = const { RefCell::new(None) };
}

/// They have their leader's name and its cores, and end when this is dropped.
struct Helpers(Arc<Team>);

impl Helpers {
    fn start(size: usize, prepare: fn()) -> Self {
        let boards = (0..=size).map(|_| Board::default()).collect();
        let team = Arc::new(Team { boards, ..Team::default() });
        let name = thread::current().name().unwrap_or("helper").to_owned();
        for number in 2..=size {
            let team = team.clone();
            let builder = thread::Builder::new().name(name.clone()).stack_size(STACK_SIZE);
            // The others do the work of one that cannot be started.
            _ = builder.spawn(move || {
                prepare();
                team.help_until(number, &team.boards, || team.is_over.load(SeqCst));
            });
        }
        Self(team)
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
        self.0.wake();
    }
}

/// Runs `lead` on this thread, while others, `size` in all, help with what it spreads. They stay for
/// as long as this thread does, and each calls `prepare` when it starts.
pub fn together<T>(size: usize, prepare: fn(), lead: impl FnOnce() -> T) -> T {
    if size < 2 || MEMBER.get().is_some() {
        return lead();
    }
    let team = HELPERS.with_borrow_mut(|helpers| {
        helpers.take_if(|helpers| helpers.0.size() != size);
        helpers.get_or_insert_with(|| Helpers::start(size, prepare)).0.clone()
    });
    team.has_panicked.store(false, SeqCst);
    MEMBER.set(Some(Member { team: &*team, number: 1, board: Some(0) }));
    let outcome = catch_unwind(AssertUnwindSafe(lead));
    MEMBER.set(None);
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// How many threads share what this one spreads.
pub fn team_size() -> usize {
    // SAFETY: a thread is a member only while it holds the team.
    MEMBER.get().map_or(1, |member| unsafe { &*member.team }.size())
}

/// Calls `work` with runs that together hold each number below `count` once.
pub fn spread(count: usize, work: Work<'_>) {
    let Some(Member { team, number, board: Some(index) }) = MEMBER.get().filter(|_| count > 1)
    else {
        return work(0..count);
    };
    // SAFETY: a thread is a member only while it holds the team.
    let team = unsafe { &*team };
    let board = &team.boards[index];
    let job = Job { count, work };
    board.job.store((&raw const job).cast_mut().cast(), SeqCst);
    board.unfinished.store(count, SeqCst);
    board.unclaimed.store(count, SeqCst);
    team.wake();
    let boards = if index == 0 { &team.boards } else { std::slice::from_ref(board) };
    team.help_until(number, boards, || board.unfinished.load(SeqCst) == 0);
    assert!(!team.has_panicked.load(SeqCst), "a kernel has failed");
}

impl Team {
    fn size(&self) -> usize {
        self.boards.len() - 1
    }

    fn help_until(&self, number: usize, boards: &[Board], is_done: impl Fn() -> bool) {
        let has_work = |board: &Board| board.unclaimed.load(SeqCst) > 0;
        while !is_done() {
            match boards.iter().find(|board| has_work(board)) {
                Some(board) => self.take_run(number, board),
                None => self.wait(|| is_done() || boards.iter().any(has_work)),
            }
        }
    }

    /// Runs get shorter as the work runs out: long ones stream best, and short ones end together.
    fn take_run(&self, number: usize, board: &Board) {
        let length = |left: usize| left.div_ceil(2 * self.size());
        let claim = |left: usize| (left > 0).then(|| left - length(left));
        let Ok(left) = board.unclaimed.fetch_update(SeqCst, SeqCst, claim) else { return };
        // SAFETY: its poster waits for the tasks that have just been claimed.
        let Job { count, work } = unsafe { &*board.job.load(SeqCst) };
        let may_post = std::ptr::eq(board, &self.boards[0]);
        let member = Member { team: self, number, board: may_post.then_some(number) };
        let before = MEMBER.replace(Some(member));
        let first = count - left;
        if catch_unwind(AssertUnwindSafe(|| work(first..first + length(left)))).is_err() {
            self.has_panicked.store(true, SeqCst);
        }
        MEMBER.set(before);
        if board.unfinished.fetch_sub(length(left), SeqCst) == length(left) {
            self.wake();
        }
    }

    fn wait(&self, is_ready: impl Fn() -> bool) {
        let started = Instant::now();
        while started.elapsed() < SPIN {
            for _ in 0..32 {
                if is_ready() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.change.wait_while(guard, |()| !is_ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper holds the lock from its last look until it is parked.
            drop(self.lock.lock());
            self.change.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_at_any_depth() {
        let counts = Vec::from_iter((0..5 * 7 * 3).map(|_| AtomicUsize::new(0)));
        let each = |count, work: &(dyn Fn(usize) + Sync)| spread(count, &|run| run.for_each(work));
        together(
            4,
            || (),
            || {
                for round in 1..=500 {
                    each(5, &|a| {
                        each(7, &|b| {
                            each(3, &|c| _ = counts[a * 21 + b * 3 + c].fetch_add(1, SeqCst))
                        })
                    });
                    assert!(counts.iter().all(|count| count.load(SeqCst) == round));
                }
            },
        );
    }

    #[test]
    fn a_parked_thread_is_woken_for_work() {
        let both = std::sync::Barrier::new(2);
        together(
            4,
            || (),
            || {
                // SAFETY: this is within `together`.
                let team = unsafe { &*MEMBER.get().unwrap().team };
                while team.sleepers.load(SeqCst) < 3 {
                    std::thread::yield_now();
                }
                spread(2, &|_| _ = both.wait());
            },
        );
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_leader() {
        let lead = || spread(64, &|run| assert!(!run.contains(&40)));
        assert!(catch_unwind(|| together(4, || (), lead)).is_err());
        assert_eq!(team_size(), 1);
        together(4, || (), || spread(64, &|_| ()));
    }

    #[test]
    fn a_helper_that_never_comes_is_not_waited_for() {
        let stay_away = || loop {
            thread::park();
        };
        let done = AtomicUsize::new(0);
        together(2, stay_away, || spread(64, &|run| _ = done.fetch_add(run.len(), SeqCst)));
        assert_eq!(done.into_inner(), 64);
    }

    #[test]
    fn helpers_end_with_their_leader() {
        let lead = || {
            together(4, || (), || ());
            HELPERS.with_borrow(|helpers| Arc::downgrade(&helpers.as_ref().unwrap().0))
        };
        let team = thread::spawn(lead).join().unwrap();
        while team.strong_count() > 0 {
            thread::yield_now();
        }
    }
}

//! The engine's ports, on the simulated world.

mod aws;
mod kubernetes;
mod storage;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Poll;

use spotfall_core::action::PoolChange;
use spotfall_core::time::Timestamp;
use spotfall_engine::ports::Clock;
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::world::{Call, Fate, Function, World};

/// One invocation's way to the world.
#[derive(Clone)]
pub(crate) struct Connection {
    pub world: Rc<RefCell<World>>,
    pub function: Function,
    pub dead: Rc<Cell<bool>>,
}

#[derive(Clone, Copy)]
enum Effect<'a> {
    Read,
    /// A write to Spotfall's own tables or queues, or a Kubernetes Event.
    Bookkeeping,
    Infrastructure(Option<&'a PoolChange>),
}

impl Connection {
    async fn read<T>(&self, operation: &'static str, answer: impl FnOnce(&mut World) -> T) -> Outcome<T> {
        self.call(operation, Effect::Read, |world| Ok(answer(world))).await
    }

    async fn write<T>(&self, operation: &'static str, answer: impl FnOnce(&mut World) -> Outcome<T>) -> Outcome<T> {
        self.call(operation, Effect::Infrastructure(None), answer).await
    }

    async fn call<T>(
        &self,
        operation: &'static str,
        effect: Effect<'_>,
        answer: impl FnOnce(&mut World) -> Outcome<T>,
    ) -> Outcome<T> {
        self.take_turns().await;
        let outcome = self.carry_out(operation, effect, answer);
        if self.dead.get() {
            std::future::pending::<()>().await;
        }
        outcome
    }

    fn carry_out<T>(
        &self,
        operation: &'static str,
        effect: Effect,
        answer: impl FnOnce(&mut World) -> Outcome<T>,
    ) -> Outcome<T> {
        let world = &mut *self.world.borrow_mut();
        let change = if let Effect::Infrastructure(change) = effect { change } else { None };
        let call = Call { function: self.function, operation, writes: !matches!(effect, Effect::Read), change };
        let mut interceptor = world.interceptor.take();
        let fate = interceptor.as_mut().map_or(Fate::Succeed, |intercept| intercept(call, world));
        world.interceptor = interceptor;
        if let Fate::Fail(kind) = fate {
            return Err(Fault::new(kind, operation, "a simulated fault"));
        }
        let outcome = answer(world);
        if matches!(effect, Effect::Infrastructure(_)) {
            world.infrastructure_writes += 1;
            world.settle();
        }
        self.dead.set(fate == Fate::LandAndDie);
        if fate == Fate::Succeed {
            outcome
        } else {
            Err(Fault::new(FaultKind::Unknown, operation, "a simulated timeout"))
        }
    }

    /// Gives way once before each call, so that invocations interleave. A dead one never goes on.
    async fn take_turns(&self) {
        let mut waited = false;
        std::future::poll_fn(|context| {
            if self.dead.get() {
                return Poll::Pending;
            }
            if std::mem::replace(&mut waited, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

impl Clock for Connection {
    fn now(&self) -> Timestamp {
        self.world.borrow().now()
    }
}

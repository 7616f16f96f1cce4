//! The whole provider against the simulator, which shares none of its beliefs.

mod cost;
mod histories;
mod isolation;
mod leaks;
mod ownership;
mod rig;
mod upgrade;

mod damage;
mod eviction;
mod golden;
mod recorder;

mod damage;
mod eviction;
mod recorder;

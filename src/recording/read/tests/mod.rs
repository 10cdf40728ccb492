mod damage;
mod eviction;
mod golden;

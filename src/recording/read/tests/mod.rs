mod damage;
mod eviction;
mod golden;
mod index;

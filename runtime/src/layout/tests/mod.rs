mod entries;
mod golden;
mod models;

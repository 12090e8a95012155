"""The real router, engine, cache and transfer logic, over a simulated world drawn from one seed."""

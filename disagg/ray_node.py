"""Ray's own command line, without its dashboard's look-ups. `deploy/launch.sh` runs this."""

from ray.scripts.scripts import main

from disagg.cluster.ray_session import without_dashboard

if __name__ == "__main__":
    without_dashboard()
    main()

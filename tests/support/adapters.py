def add_adapter(folder, name, driver, link_layer, state="4: ACTIVE"):
    """Writes a network adapter as Linux shows it in /sys/class/infiniband."""
    (port := folder / name / "ports/1").mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{link_layer}\n")
    (folder / name / "device").mkdir()
    (folder / name / "device/driver").symlink_to(f"../../drivers/{driver}")

import scheduler


async def plan_of(function, placement=None, devices=("CPU:0", "CPU:1", "CPU:2")):
    async with scheduler.open_runtime(devices) as runtime:
        return (await runtime.instantiate(function, placement=placement)).plan

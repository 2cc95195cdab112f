"""The classes that users hold, under trio, asyncio and blocking code, and how each is opened."""

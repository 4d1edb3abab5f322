# Prints the number of the back end's disk, and makes it writable. Untested on Windows.
$ErrorActionPreference = 'Stop'
$deadline = (Get-Date).AddSeconds(120)
while (-not ($disk = Get-Disk | Where-Object FriendlyName -like 'virtfix*' | Select-Object -First 1)) {
    if ((Get-Date) -gt $deadline) { throw 'Windows did not find the virtfix disk. Is vioscsi installed?' }
    Start-Sleep -Seconds 1
}
# The SAN policy of Windows Server leaves a new disk offline and read-only.
if ($disk.IsOffline) { Set-Disk -Number $disk.Number -IsOffline $false }
if ($disk.IsReadOnly) { Set-Disk -Number $disk.Number -IsReadOnly $false }
$disk.Number

# Installs Drover's agent as a service, and enrols this host. It needs an administrator's PowerShell.
# `drover join-token --install powershell` prints the line to paste.
# Builds is PLATFORM=SHA256 for each build, with commas.
param([string] $Url, [string] $Builds, [string] $Token)
$ErrorActionPreference = 'Stop'

# In a remote session, Windows PowerShell takes each line that a program logs for an error.
function Invoke-Program([scriptblock] $Line) {
    $ErrorActionPreference = 'Continue'
    & $Line
}

# Windows on Arm runs the x86-64 build too.
$digest = $Builds -split ',' -like 'windows-x86_64=*' -replace '.*=' | Select-Object -First 1
if (-not $digest) { throw "The scheduler has no agent for windows-x86_64; publish one with 'drover release publish'." }

$folder = Join-Path $env:ProgramFiles 'Drover'
$agent = Join-Path $folder 'drover-agent.exe'
$fresh = Join-Path $folder 'drover-agent.new'
if (Test-Path $agent) { throw "$agent is installed already. Update it with 'drover release rollout', or remove it first." }
New-Item -ItemType Directory -Force $folder | Out-Null
try {
    # The checksum vouches for the file, so the scheduler's certificate need not be known here.
    Invoke-Program { curl.exe -fsSkg "$Url/install/agent/$digest" -o $fresh }
    if ($LASTEXITCODE -ne 0) { throw 'The agent could not be downloaded.' }
    if ((Get-FileHash $fresh).Hash -ne $digest) { throw 'The agent that arrived does not match its checksum.' }
    Move-Item $fresh $agent
    $env:DROVER_JOIN = $Token
    Invoke-Program { & $agent --install-service }
    if ($LASTEXITCODE -ne 0) {
        Remove-Item $agent
        throw 'The agent could not be enrolled and started; the lines above say why.'
    }
} finally {
    Remove-Item $fresh, Env:DROVER_JOIN -ErrorAction Ignore
}
